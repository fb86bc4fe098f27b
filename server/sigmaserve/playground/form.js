// The request form. The model card determines which controls are visible and what choices they have.

import { $, createElement, omitKeys, parseValue, persistState } from "./dom.js";
import { formatError } from "./errors.js";
import { SECTIONS, SHARED_FIELDS } from "./fields.js";
import { getLoraNames, loraPicker } from "./loras.js";

// Until a model has been loaded, the server knows only its name.
const EMPTY_CARD = {
  fields: ["model", "prompt", "loras", "seed", "n"],
  ...{ samplers: {}, schedules: {}, limits: { max_steps: Infinity }, defaults: {}, labels: [] },
};

const RANDOM_SEED = "-1";

const controls = new Map();
let cards = [];
let selectedCard;
let valuesByModel = {}; // The values that each model had when it was last selected.

export const getModelCard = () => selectedCard;
export const getModelCards = () => cards;

/** Returns the text of every control, including the hidden ones. */
export const getValues = () => Object.fromEntries([...controls].map(([name, { store }]) => [name, store.value]));
export const getState = () => ({ values: getValues(), valuesByModel: { ...valuesByModel } });

export function setState(state) {
  setValues(state.values);
  valuesByModel = state.valuesByModel;
}

export function buildForm(models) {
  cards = models.map((model) => ({ ...EMPTY_CARD, ...model }));
  for (const [section, fields] of Object.entries(SECTIONS)) {
    for (const [name, field] of Object.entries(fields)) {
      controls.set(name, createControl(name, field));
      $(`#${section}`).append(controls.get(name).container);
    }
  }
  controls.get("model").input.addEventListener("input", ({ target: { value: model } }) => {
    const sharedValues = Object.fromEntries(SHARED_FIELDS.map((name) => [name, controls.get(name).input.value]));
    setValues({ ...valuesByModel[model], ...sharedValues, model });
  });
  $("#request").addEventListener("input", updateVisibility);
  setState(persistState("form", getState) ?? { values: {}, valuesByModel });
}

/** Applies a new response of GET /models. An unloaded model keeps its controls, and a deleted one stays selected. */
export function updateModelCards(models) {
  const previous = selectedCard;
  const getOldCard = (name) => omitKeys(cards.find((card) => card.name === name) ?? EMPTY_CARD, ["error"]);
  cards = models.map((model) => ({ ...getOldCard(model.name), ...model }));
  if (!cards.some(({ name }) => name === previous.name)) cards.push({ ...previous, state: "removed" });
  selectedCard = cards.find(({ name }) => name === previous.name);
  if (JSON.stringify(selectedCard) !== JSON.stringify(previous)) return setValues(getValues());
  renderModelOptions();
  updateVisibility();
}

/** Returns the visible, non-empty fields. The server chooses defaults for the rest. */
export function getFields() {
  const fields = {};
  for (const [name, { field, input, store, container }] of controls) {
    const text = store.value.trim();
    if (!text || container.closest("[hidden]") || (name === "seed" && text === RANDOM_SEED)) continue;
    if (name === "loras") fields.loras = JSON.parse(text);
    else if (field.isList)
      fields[name] = text
        .split(/[\s,[\]]+/)
        .filter(Boolean)
        .map(parseValue);
    else fields[name] = field.rows || name === "model" ? input.value : parseValue(text);
  }
  return fields;
}

/** Sets every control, and empties those that `values` omits. An unknown model leaves the selected one. */
export function setValues(values) {
  if (selectedCard) valuesByModel[selectedCard.name] = getValues();
  selectedCard = cards.find((card) => card.name === values.model) ?? selectedCard ?? cards[0];
  renderModelOptions();
  for (const [name, { field, input, store }] of controls) {
    if (name === "model") continue;
    const text = name === "loras" && Array.isArray(values.loras) ? JSON.stringify(values.loras) : values[name];
    const getTitle = (value) => (value === "" ? "auto" : name === "class_label" ? selectedCard.labels[value] : value);
    // Without the model's choices, a value is kept until they are known.
    const choices = field.choices && (selectedCard.family ? field.choices(selectedCard) : ["", text ?? ""]);
    if (choices) input.replaceChildren(...choices.map((value) => new Option(getTitle(value), value)));
    store.value = String(text ?? "");
    if (input.selectedIndex === -1) input.selectedIndex = 0;
  }
  $("#request").dispatchEvent(new Event("input"));
}

export const clearValues = (names) => setValues(omitKeys(getValues(), names));

/** Shows the resolved defaults in the empty controls: as a placeholder, or in the title of the `auto` option. */
export function showResolved(parameters) {
  for (const [name, { field, input, slider }] of controls) {
    if (name === "loras") continue;
    const value = parameters[name] ?? "";
    const text = String(typeof value === "number" && !Number.isInteger(value) ? Number(value.toPrecision(4)) : value);
    const isDefault = text && text !== "auto" && !input.value.trim();
    if (!field.choices) input.placeholder = name === "seed" ? "random" : isDefault ? text : "";
    else if (name !== "model") {
      const title = name === "class_label" ? selectedCard.labels[value] : text;
      input.options[0].text = isDefault ? `auto: ${title}` : "auto";
    }
    if (slider && text) slider.value = value;
  }
}

/** Clears all field errors, then shows `error` beside its field. Returns the field's element, if it is visible. */
export function showFieldError(error) {
  for (const { input, message } of controls.values()) [input.ariaInvalid, message.textContent] = [null, ""];
  const control = controls.get(error?.param);
  if (!control || control.container.closest("[hidden]")) return null;
  control.message.textContent = formatError(error);
  control.input.ariaInvalid = "true";
  control.container.closest("details")?.setAttribute("open", "");
  return control.container;
}

/** Options that did not change are kept, because replacing them would close an open list. */
function renderModelOptions() {
  const { input } = controls.get("model");
  const hasStates = cards.some(({ state }) => state !== "loaded");
  input.length = Math.min(input.length, cards.length);
  for (const [index, { name, state }] of cards.entries()) {
    const label = hasStates ? `${name} · ${state}` : name;
    if (input[index]?.label !== label || input[index].value !== name) input[index] = new Option(label, name);
  }
  input.value = selectedCard.name;
}

/** `input` is the element that has the label and the focus, and `store.value` is the control's text. */
function createControl(name, field) {
  const tag = field.choices ? "select" : field.rows ? "textarea" : "input";
  const picker = name === "loras" ? loraPicker : null;
  const input = picker?.input ?? createElement(tag, { id: `field-${name}`, name, autocomplete: "off" });
  const message = createElement("p", { id: `error-${name}`, className: "error", role: "alert" });
  input.setAttribute("aria-describedby", message.id);
  if (field.rows) input.rows = field.rows;
  let slider;
  if (field.slider) {
    const [min, max, step] = field.slider;
    slider = createElement("input", { type: "range", min, max, step, ariaLabel: `${field.label}, slider` });
    slider.addEventListener("input", () => (input.value = slider.value));
  }
  const container = createElement(
    "div",
    { className: `field span-${field.rows || slider ? 8 : (field.span ?? 4)}` },
    createElement("label", { htmlFor: input.id }, field.label),
    slider ? createElement("div", { className: "slider-row" }, slider, input) : (picker?.element ?? input),
    message,
  );
  return { field, input, store: picker ?? input, slider, message, container };
}

function updateVisibility() {
  const { fields, samplers, schedules, limits, defaults } = selectedCard;
  const getValue = (name) => controls.get(name).input.value.trim();
  const allOptions = [...Object.values(samplers), ...Object.values(schedules)].flat();
  const activeOptions = [
    samplers[getValue("sampler")],
    getValue("sigmas") ? [] : schedules[getValue("schedule")],
  ].flat();
  const conditions = {
    model: cards.length > 1 || selectedCard.state !== "loaded",
    loras: Boolean(getLoraNames().length || loraPicker.value),
    prompt_syntax: fields.includes("prompt"),
    width: limits.resizable,
    height: limits.resizable,
    steps: !getValue("sigmas"),
    schedule: !getValue("sigmas"),
    blend: Boolean(getValue("blend_seed")),
    file_quality: ["jpeg", "webp"].includes(getValue("format") || defaults.format),
  };
  for (const [name, { container }] of controls) {
    const isActive = activeOptions.includes(name) || !allOptions.includes(name);
    container.hidden = !(fields.includes(name) && isActive && (conditions[name] ?? true));
  }
}
