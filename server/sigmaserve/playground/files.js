// Reads a dropped file.

import { fetchJson, parseJson } from "./api.js";
import { createElement } from "./dom.js";

const MAX_FILE_MB = 256; // The file is read into one string, whose length a browser limits.

// In every format the metadata is ASCII JSON, which ends at the first `}}` outside a string.
const METADATA_PATTERN = /\{"sigmaserve":[12],(?:"(?:[^"\\]|\\.)*"|[^"}]|\}(?!\}))*\}\}/;

/** Resolves to the file's `name`, its `dataUrl`, and the generation `metadata` that it embeds, if any. */
export async function readFile(file) {
  if (file.size > MAX_FILE_MB * 1e6) throw new Error(`${file.name} exceeds the limit of ${MAX_FILE_MB} MB.`);
  try {
    return { name: file.name, metadata: parseMetadata(await file.arrayBuffer()), dataUrl: await readAsDataUrl(file) };
  } catch {
    throw new Error(`${file.name} cannot be read. Choose an image file.`);
  }
}

/** Resolves to a source image for the editor, or rejects if the server cannot read the file. */
export async function loadImage({ name, dataUrl }, model) {
  const request = { model, image: dataUrl, n: 1 };
  await fetchJson("resolve", request);
  // The server also reads formats that a browser does not, such as HEIF and TIFF. Strength 0 converts the file.
  const { src, naturalWidth, naturalHeight } = await decodeImage(dataUrl).catch(async () => {
    const [{ b64 }] = (await fetchJson("generate", { ...request, strength: 0, format: "jpeg" })).images;
    if (!b64) throw new Error(`The safety checker flagged ${name}.`);
    return decodeImage(`data:image/jpeg;base64,${b64}`);
  });
  return { name, dataUrl, previewUrl: src, width: naturalWidth, height: naturalHeight };
}

function decodeImage(src) {
  return new Promise((resolve, reject) => {
    const image = createElement("img", { onload: () => resolve(image), onerror: reject, src });
  });
}

function parseMetadata(bytes) {
  try {
    const metadata = parseJson(new TextDecoder("latin1").decode(bytes).match(METADATA_PATTERN)[0]);
    const { model, loras = [], controlnets = [] } = metadata.parameters;
    const hasValidNames = [loras, controlnets].every((list) => list.every(({ name }) => typeof name === "string"));
    return model && hasValidNames && Array.isArray(metadata.needs) ? metadata : null;
  } catch {
    return null;
  }
}

function readAsDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}
