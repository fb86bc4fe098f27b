// The undoable actions, which replace typed or painted input: restoring settings, and changing an input image.

import { fetchJson } from "./api.js";
import * as conditions from "./conditions.js";
import { $, omitKeys, showDialog } from "./dom.js";
import * as editor from "./editor.js";
import { getLabel } from "./fields.js";
import { loadImage, readFile } from "./files.js";
import * as form from "./form.js";
import { loadModel, refreshLists } from "./models.js";
import { getRequest } from "./request.js";
import { showError, showStatus } from "./status.js";

const SIZE_FIELDS = ["width", "height"];
// A restored group stays empty if it equals the server's default, so that it follows later changes to other fields.
const DEFAULTED_FIELD_GROUPS = [SIZE_FIELDS, ["n"], ["clip"], ["format", "file_quality"], ["metadata"]];
// It matches every prompt that the default syntax changes: a LoRA tag, a weight or BREAK.
const SYNTAX_PATTERN = /[<＜]\s*(?:lora|lyco)\s*[:：]|:[-+\s\d.]+\)|\bBREAK\b/i;
const MAX_ASPECT_RATIO_ERROR = 0.03;
const INPUT_NAMES = {
  ...{ image: "source image", negative_prompt: "negative prompt", noise: "initial noise" },
  ...{ reference_images: "reference images", controlnets: "control images" },
};

const formatList = (items) => new Intl.ListFormat("en").format(items);
const getSizeText = () => SIZE_FIELDS.map((name) => form.getValues()[name]).join("×");
let restoredSizeText = null; // The size of a restored image, unless a source image that is still missing needs it.
let undoState = null;
let loadCount = 0;

const saveState = () => ({
  form: form.getState(),
  editor: editor.getState(),
  conditions: conditions.getState(),
  restoredSizeText,
});

/** Shows `status`, and a button that undoes `action` by returning to `state`. The next input removes the button. */
function offerUndo(action, status, state) {
  showStatus(status);
  undoState = state;
  Object.assign($("#undo"), { textContent: `Undo ${action}`, hidden: false });
}

/**
 * Sets the form to an image's settings, and reports whatever would keep them from reproducing it.
 * `metadata` is in the format that files embed. The second argument has the image's inputs, if they are known.
 */
export async function restoreSettings(metadata, { references, controlnets, ...source } = {}) {
  const { parameters, needs = [], weights_hash } = metadata;
  const previousState = saveState();
  const cards = form.getModelCards();
  const card =
    cards.find(({ name }) => name === parameters.model) ?? cards.find((each) => each.weights_hash === weights_hash);
  const { name: model, state } = card ?? form.getModelCard();
  if (state !== "loaded") {
    showStatus(`Loading ${model}…`);
    try {
      await loadModel(model);
    } catch (error) {
      return showError(error);
    }
  }
  const acceptedFields = form.getModelCards().find(({ name }) => name === model)?.fields ?? [];
  const needsImage = needs.includes("image");
  const needsSize = needsImage || needs.includes("reference_images") || needs.includes("controlnets");
  const keptValues = Object.entries(form.getValues()).filter(
    ([name]) => name === "strength" || needs.includes(name) || !acceptedFields.includes(name),
  );
  const values = { ...Object.fromEntries(keptValues), ...parameters, model };
  const syntax = acceptedFields.includes("prompt") ? getPromptSyntax(values) : form.getValues().prompt_syntax;
  form.setValues({ ...values, prompt_syntax: syntax });
  editor.updateState({ ...source, isEnabled: Boolean(source.image || (needsImage && editor.getState().image)) });
  const current = conditions.getState();
  const addImage = (entry, index) => ({ ...entry, image: current.controlnets[index]?.image });
  conditions.updateState({
    references: references ?? (needs.includes("reference_images") ? current.references : []),
    controlnets: controlnets ?? (parameters.controlnets ?? []).map(addImage),
  });
  restoredSizeText = null;
  if (needsImage && editor.getSource().image) clearConflictingSize(editor.getSource().image);

  const [resolved, defaults] = await Promise.all(
    [getRequest(), omitKeys(getRequest(), DEFAULTED_FIELD_GROUPS.flat())].map((request) =>
      fetchJson("resolve", request).catch(() => null),
    ),
  );
  const isDefault = (name) =>
    defaults && defaults.parameters[name] === parameters[name] && !(needsSize && SIZE_FIELDS.includes(name));
  form.clearValues(DEFAULTED_FIELD_GROUPS.filter((group) => group.every(isDefault)).flat());
  if (!needsSize) restoredSizeText = getSizeText();
  const notes = [
    !card && `Its model, ${parameters.model}, is not served here.`,
    ...describeMissingInputs(needs),
    ...(resolved ? describeDifferences(metadata, resolved) : ["The server did not accept them."]),
  ].filter(Boolean);
  const isSourceUnused = editor.getState().image && !editor.getState().isEnabled;
  const summary = notes.length ? "Settings partly restored." : "Settings restored.";
  const sourceNote = isSourceUnused ? ["The source image is kept, but switched off."] : [];
  offerUndo("restore", [summary, ...notes, ...sourceNote].join(" "), previousState);
}

/** Settings without `prompt_syntax` are literal. The control stays empty unless that matters for these prompts. */
function getPromptSyntax({ prompt, negative_prompt, prompt_syntax = "literal" }) {
  if (prompt_syntax === "a1111") return prompt_syntax;
  return prompt_syntax === "literal" && SYNTAX_PATTERN.test(`${prompt}\n${negative_prompt}`) ? "literal" : "";
}

function describeMissingInputs(needs) {
  const request = getRequest();
  const formatNames = (names) => formatList(names.map((name) => INPUT_NAMES[name] ?? name));
  const isPresent = (name) => (name === "controlnets" ? request[name]?.every(({ image }) => image) : name in request);
  const [present, missing] = [needs.filter(isPresent), needs.filter((name) => !isPresent(name))];
  return [
    missing.length && `Missing from the file: its ${formatNames(missing)}. The result will differ.`,
    present.length && `The file does not store its ${formatNames(present)}, so the current input is kept.`,
    request.mask && needs.includes("image") && !needs.includes("mask") && "It had no mask, but one is painted.",
  ];
}

function describeDifferences(metadata, resolved) {
  const { parameters, weights_hash, precision, image_hashes } = metadata;
  const names = Object.keys(omitKeys(parameters, ["model", "strength", "prompt_syntax"]));
  const format = (value) => (Array.isArray(value) ? JSON.stringify(value) : String(value));
  const differing = names.filter((name) => format(parameters[name]) !== format(resolved.parameters[name]));
  const describeVersions = (key, label) => {
    const changed = Object.keys(metadata[key] ?? {}).filter((name) => metadata[key][name] !== resolved[key]?.[name]);
    return changed.length && `It was generated with another version of the ${label} ${formatList(changed)}.`;
  };
  const hasOtherImages = image_hashes && JSON.stringify(image_hashes) !== JSON.stringify(resolved.image_hashes);
  if (resolved.parameters.plan && !parameters.plan) differing.push("plan");
  return [
    weights_hash && weights_hash !== resolved.weights_hash && "It was generated with different weights.",
    describeVersions("lora_hashes", "LoRA"),
    describeVersions("controlnet_hashes", "ControlNet"),
    hasOtherImages && resolved.image_hashes && "It was generated from other input images.",
    precision && precision !== resolved.precision && `It was generated in ${precision}, not ${resolved.precision}.`,
    differing.length && `Different here: ${formatList(differing.map(getLabel))}.`,
  ];
}

/** Empties a size that was restored from another image or would distort `image`. Returns whether it did. */
function clearConflictingSize(image) {
  const { width, height } = form.getFields();
  const isDistorting = Math.abs(Math.log(width / height / (image.width / image.height))) > MAX_ASPECT_RATIO_ERROR;
  const isConflicting = Boolean(width && height) && (isDistorting || getSizeText() === restoredSizeText);
  if (isConflicting) form.clearValues(SIZE_FIELDS);
  return isConflicting;
}

/** Enables `image` as the source image. The mask is kept if the previous image had the same size. */
function useSourceImage(image) {
  const previousState = saveState();
  const { image: previous, mask } = previousState.editor;
  const isSameSize = previous?.width === image.width && previous?.height === image.height;
  editor.updateState({ image, mask: isSameSize ? mask : null, isEnabled: true });
  const sizeNote = clearConflictingSize(image) ? " Width and Height now follow it." : "";
  offerUndo("image", `The source image is ${image.width}×${image.height}.${sizeNote}`, previousState);
  $("#editor").scrollIntoView({ block: "nearest" });
}

/** Makes a file, given by `name` and `dataUrl`, the source image. A file that cannot be read changes nothing. */
async function editImage(file) {
  const loadIndex = ++loadCount;
  showStatus("Loading the image…");
  try {
    const image = await loadImage(file, form.getModelCard().name);
    if (form.getModelCard().state !== "loaded") await refreshLists(); // Reading the image has loaded it.
    if (loadIndex === loadCount) useSourceImage(image);
  } catch (error) {
    if (loadIndex === loadCount) showError(error, file.name);
  }
}

/** Loads `files`, and passes the images to `getChanges`, which returns the new reference images or ControlNets. */
async function loadConditions(files, getChanges) {
  showStatus("Loading the image…");
  const images = [];
  for (const file of files) {
    try {
      images.push(await loadImage(file, form.getModelCard().name));
    } catch (error) {
      return showError(error, file.name);
    }
  }
  const previousState = saveState();
  conditions.updateState(getChanges(images));
  if (getSizeText() === restoredSizeText) form.clearValues(SIZE_FIELDS); // The size follows the new image.
  offerUndo("image", `Loaded ${formatList(images.map(({ name }) => name))}.`, previousState);
}

const takesReferences = () => form.getModelCard().fields.includes("reference_images");
const readFiles = (blobs) => Promise.all(blobs.map(readFile)).catch(showError);

/** Makes a generated image the only reference or, on a model that takes none, the source image. */
export const editResult = (file) =>
  takesReferences() ? loadConditions([file], (references) => ({ references })) : editImage(file);

/** Restores a file's settings, or uses it as the source image. With `preferReferences`, as a reference if possible. */
export async function openFiles(blobs, { preferReferences = false } = {}) {
  const files = await readFiles(blobs);
  if (!files) return;
  const choice = files[0].metadata ? await showDialog($("#dropped")) : "edit";
  if (choice === "restore") await restoreSettings(files[0].metadata);
  if (choice !== "edit") return;
  try {
    await loadModel(form.getModelCard().name); // Only a loaded model's card shows whether it takes references.
  } catch (error) {
    return showError(error);
  }
  await (preferReferences && takesReferences() ? loadConditions(files, conditions.addReferences) : editImage(files[0]));
}

function updateEditor(action, status, changes) {
  const previousState = saveState();
  editor.updateState(changes);
  offerUndo(action, status, previousState);
}

addEventListener("choose-conditions", async ({ detail: { blobs, getChanges } }) => {
  const files = await readFiles(blobs);
  if (files) await loadConditions(files, getChanges);
});
addEventListener("remove-condition", ({ detail: changes }) => {
  const previousState = saveState();
  conditions.updateState(changes);
  offerUndo("removal", "Image removed.", previousState);
});
$("#use-source").addEventListener("change", ({ target }) => {
  if (target.checked) useSourceImage(editor.getState().image);
  else editor.updateState({ isEnabled: false });
});
$("#clear-mask").addEventListener("click", () => {
  if (editor.getState().mask) updateEditor("clear", "Mask cleared.", { mask: null });
});
$("#remove-image").addEventListener("click", () => {
  $("#file").focus();
  updateEditor("removal", "Source image removed.", { image: null, mask: null, isEnabled: false });
});
$("#undo").addEventListener("click", () => {
  $("#generate").focus();
  form.setState(undoState.form);
  editor.updateState(undoState.editor);
  conditions.updateState(undoState.conditions);
  restoredSizeText = undoState.restoredSizeText;
  showStatus("Undone.");
});
$("#request").addEventListener("input", ({ target }) => {
  if (target.type !== "file") $("#undo").hidden = true;
});
