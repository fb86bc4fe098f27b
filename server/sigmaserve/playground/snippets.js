// Shows a request as runnable code. The code reads the API key from the environment, and input images from files.

import { hasApiKey } from "./api.js";
import { $, createElement } from "./dom.js";
import { getInputFields, getStem } from "./request.js";

const COPY_FEEDBACK_MS = 2000;
// A file's value in a request is this marker and the file's index. No prompt contains it.
const FILE_MARKER = `file${String(Math.random()).slice(2)}-`;
const getUrl = () => new URL("generate", location.href).href;
const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** Opens the dialog for `settings`, which must include `format`, and for the input images from `getInputs`. */
export function showCode(settings, inputs, seedNote = "") {
  const files = [];
  const addFile = ({ name, dataUrl }) => {
    const isTaken = files.some((file) => file.name === name);
    return FILE_MARKER + (files.push({ name: isTaken ? `${files.length}-${name}` : name, dataUrl }) - 1);
  };
  const fields = { ...settings, ...getInputFields(inputs, addFile) };
  // The output of an edit is named after its first input. It must never overwrite any input.
  let stem = files[0]?.name && getStem(files[0].name);
  while (files.some(({ name }) => getStem(name) === stem)) stem += "-edited";
  $("#curl").value = formatCurl(fields, files, stem ?? "image");
  $("#python").value = formatPython(fields, files, stem ? `${stem}-` : "");
  const links = files.map(({ name, dataUrl }) => createElement("a", { href: dataUrl, download: name }, name));
  $("#code-files").replaceChildren(
    ...links.flatMap((link, index) => [index ? " and " : "Save these where the code runs: ", link]),
  );
  $("#code-seed").textContent = seedNote;
  $("#code").showModal();
}

function formatCurl(fields, files, outputStem) {
  const json = JSON.stringify(fields);
  const printText = (text) => `printf %s ${quoteForShell(text)}`;
  const commands = json
    .split(new RegExp(`${FILE_MARKER}(\\d+)`))
    .map((part, index) => (index % 2 ? `base64 < ${quoteForShell(files[part].name)} | tr -d '\\n'` : printText(part)));
  const printBody = files.length ? `{\n  ${commands.join("\n  ")}\n}` : printText(json);
  const imageOutput = `-H 'Accept: image/${fields.format}' -o ${quoteForShell(`./${outputStem}.${fields.format}`)}`;
  return [
    `${printBody} |\n  curl --fail-with-body ${quoteForShell(getUrl())} --data-binary @-`,
    "-H 'Content-Type: application/json'",
    ...(hasApiKey() ? ['-H "Authorization: Bearer $SIGMASERVE_API_KEY"'] : []),
    (fields.n ?? 1) === 1 ? imageOutput : "-o response.json",
  ].join(" \\\n    ");
}

function formatPython(fields, files, outputPrefix) {
  const toLiteral = (value) => (value === true ? "True" : value === false ? "False" : JSON.stringify(value));
  const readFile = (_, index) => `base64.b64encode(pathlib.Path(${toLiteral(files[index].name)}).read_bytes()).decode()`;
  const filePattern = new RegExp(`"${FILE_MARKER}(\\d+)"`, "g");
  const entries = Object.entries(fields).map(([name, value]) => [name, toLiteral(value).replace(filePattern, readFile)]);
  const headers = hasApiKey() ? `, headers={"Authorization": "Bearer " + os.environ["SIGMASERVE_API_KEY"]}` : "";
  const outputPath = `${outputPrefix && `${toLiteral(outputPrefix)} + `}f"{image['seed']}.${fields.format}"`;
  return `import base64, ${hasApiKey() ? "os, " : ""}pathlib, httpx

request = {
${entries.map(([name, code]) => `    "${name}": ${code},\n`).join("")}}
response = httpx.post(${toLiteral(getUrl())}, json=request${headers}, timeout=None)
for image in response.raise_for_status().json()["images"]:
    if image["b64"]:  # None if the safety checker flagged the image.
        pathlib.Path(${outputPath}).write_bytes(base64.b64decode(image["b64"]))
`;
}

for (const button of document.querySelectorAll("[data-copies]")) {
  const label = button.textContent;
  let feedbackTimer;
  button.addEventListener("click", () => {
    $(`#${button.dataset.copies}`).select();
    const isCopied = document.execCommand("copy"); // The newer clipboard interface is missing on plain HTTP.
    button.textContent = isCopied ? "Copied ✓" : "Press Ctrl+C to copy";
    clearTimeout(feedbackTimer);
    feedbackTimer = setTimeout(() => (button.textContent = label), COPY_FEEDBACK_MS);
  });
}
