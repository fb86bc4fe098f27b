// The reference images and the ControlNets. Each section is visible only for a model that takes its field.
// Choosing files dispatches `choose-conditions` on the window, and a removal `remove-condition`, so both can be undone.

import { $, createElement, parseValue } from "./dom.js";
import { getModelCard } from "./form.js";

const MAX_CONTROLNETS = 3;
const OPTIONS = { scale: ["Scale", "1"], start: ["Start", "0"], end: ["End", "1"], mode: ["Mode", "none"] };

let controlNetNames = [];
// Images are from `loadImage` in files.js. A ControlNet is a request's entry with such an image. The state is
// replaced, never modified, because tiles and Undo keep earlier ones.
let state = { references: [], controlnets: [] };

export const getState = () => state;
export const addReferences = (images) => ({ references: [...state.references, ...images] });

const acceptsField = (name) => Boolean(getModelCard()?.fields.includes(name));
const dispatch = (name, detail) => dispatchEvent(new CustomEvent(name, { detail }));

/** Returns the `references` and the `controlnets` that a request for the selected model would use. */
export const getConditions = () => ({
  references: acceptsField("reference_images") ? state.references : [],
  controlnets: acceptsField("controlnets") ? state.controlnets : [],
});

export function updateState(changes) {
  state = { ...state, ...changes };
  render();
  $("#request").dispatchEvent(new Event("input"));
}

export function setControlNetNames(names) {
  if (JSON.stringify(names) === JSON.stringify(controlNetNames)) return; // Rendering would close an open list.
  controlNetNames = names;
  render();
  updateVisibility();
}

function render() {
  $("#references ol").replaceChildren(...state.references.map(createReferenceRow));
  $("#controlnets ol").replaceChildren(...state.controlnets.map(createControlNetRow));
}

function updateVisibility() {
  const { references, controlnets } = state;
  $("#references").hidden = !acceptsField("reference_images");
  $("#references > .drop").hidden = references.length >= getModelCard()?.limits.max_reference_images;
  $("#controlnets").hidden = !(acceptsField("controlnets") && (controlNetNames.length || controlnets.length));
  $("#controlnets > .drop").hidden = controlnets.length >= MAX_CONTROLNETS;
}

/** `getChanges(images)` returns the change of the state once the chosen files are loaded. */
function listenForFiles(input, getChanges) {
  input.addEventListener("change", () => {
    if (input.files.length) dispatch("choose-conditions", { blobs: [...input.files], getChanges });
    input.value = "";
  });
}

/** Returns a row of the list `state[key]`. `withImage(image)` returns its item with another image. */
function createRow(key, index, title, image, withImage, description, ...children) {
  const properties = { className: "invisible-input", type: "file", accept: "image/*", ariaLabel: `Image of ${title}` };
  const input = createElement("input", properties);
  listenForFiles(input, ([other]) => ({ [key]: state[key].toSpliced(index, 1, withImage(other)) }));
  const preview = image ? createElement("img", { src: image.previewUrl, alt: image.name }) : "Choose";
  const remove = createElement("button", { type: "button", ariaLabel: `Remove ${title}` }, "×");
  remove.addEventListener("click", () => {
    dispatch("remove-condition", { [key]: state[key].toSpliced(index, 1) });
    $(`#${key} > .drop input`).focus();
  });
  const thumbnail = createElement("label", { className: "drop", title: image?.name ?? "" }, input, preview);
  return createElement("li", { className: "condition" }, thumbnail, description, remove, ...children);
}

function createReferenceRow(image, index) {
  const description = createElement(
    "div",
    {},
    createElement("span", { className: "truncated" }, `Image ${index + 1}: ${image.name}`),
    createElement("span", { className: "muted" }, `${image.width}×${image.height}`),
  );
  return createRow("references", index, `reference ${index + 1}`, image, (other) => other, description);
}

function createControlNetRow(entry, index) {
  const title = `ControlNet ${index + 1}`;
  const setValue = (key, value) => {
    state = { ...state, controlnets: state.controlnets.with(index, { ...state.controlnets[index], [key]: value }) };
  };
  const options = [...new Set([...controlNetNames, entry.name])].map((name) => new Option(name, name));
  const select = Object.assign(createElement("select", { ariaLabel: title }, ...options), { value: entry.name });
  select.addEventListener("input", () => setValue("name", select.value));
  const fields = Object.entries(OPTIONS).map(([key, [label, placeholder]]) => {
    const properties = { value: entry[key] ?? "", placeholder, autocomplete: "off", ariaLabel: `${label} of ${title}` };
    const input = createElement("input", properties);
    input.addEventListener("input", () => {
      const text = input.value.trim().replace(",", ".");
      setValue(key, text ? parseValue(text) : undefined);
    });
    return createElement("label", { className: "field span-2" }, label, input);
  });
  const withImage = (image) => ({ ...(state.controlnets[index] ?? entry), image });
  const details = createElement("div", { className: "fields" }, ...fields);
  return createRow("controlnets", index, title, entry.image, withImage, select, details);
}

listenForFiles($("#references input"), addReferences);
listenForFiles($("#controlnets input"), ([image]) => ({
  controlnets: [...state.controlnets, { name: controlNetNames[0], image }],
}));
$("#request").addEventListener("input", updateVisibility);
