// The LoRA picker: a search box, and a row with a scale for each selected LoRA.

import { $, createElement, parseValue } from "./dom.js";

const MAX_LORAS = 8;
const MAX_OPTIONS = 50;
const SLIDER_RANGE = { min: -2, max: 2, step: 0.05 };

let availableNames = [];
let selected = []; // The request field `loras`.
let activeIndex = 0;

const search = createElement("input", { id: "field-loras", role: "combobox", autocomplete: "off", spellcheck: false });
const options = createElement("ul", { id: "lora-options", role: "listbox", ariaLabel: "Matching LoRAs", tabIndex: -1 });
const summary = createElement("p", { className: "muted", role: "status" });
const popup = createElement("div", { id: "lora-popup" }, options, summary);
const rows = createElement("div", { id: "lora-rows" });

export const getLoraNames = () => availableNames;
export const formatLoras = (loras) => loras.map(({ name, scale = 1 }) => `${name}:${scale}`).join(", ");

/** The form stores `value` like any other control's text. It is JSON, or empty without LoRAs. */
export const loraPicker = {
  input: search,
  element: createElement("div", { className: "lora-picker" }, search, popup, rows),
  get value() {
    return selected.length ? JSON.stringify(selected) : "";
  },
  set value(text) {
    if (text === this.value) return;
    selected = text ? JSON.parse(text) : [];
    render();
  },
};

export function setLoraNames(names) {
  availableNames = names;
  renderOptions();
}

const normalize = (text) => text.normalize("NFKC").toLowerCase();
const notifyForm = () => $("#request").dispatchEvent(new Event("input"));

/** Returns the unselected names that contain every word of the query. An exact match comes first. */
function findMatches() {
  const query = normalize(search.value).trim();
  const words = query.split(/\s+/);
  const isExact = (name) => normalize(name) === query;
  return availableNames
    .filter((name) => !selected.some((lora) => lora.name === name))
    .filter((name) => words.every((word) => normalize(name).includes(word)))
    .sort((first, second) => isExact(second) - isExact(first));
}

function render() {
  rows.replaceChildren(...selected.map(createRow));
  renderOptions();
}

function renderOptions() {
  const isFull = selected.length >= MAX_LORAS;
  const isOpen = search.ariaExpanded === "true" && !isFull;
  const matches = isOpen ? findMatches() : [];
  const names = matches.slice(0, MAX_OPTIONS);
  activeIndex = Math.max(0, Math.min(activeIndex, names.length - 1));
  const createOption = (name, index) => {
    const properties = { id: `lora-option-${index}`, role: "option", ariaSelected: String(index === activeIndex) };
    return createElement("li", { ...properties, onclick: () => addLora(name) }, name);
  };
  options.replaceChildren(...names.map(createOption));
  popup.hidden = !isOpen;
  search.setAttribute("aria-activedescendant", options.children[activeIndex]?.id ?? "");
  search.readOnly = isFull;
  search.placeholder = isFull ? `The limit is ${MAX_LORAS} LoRAs` : `Search ${availableNames.length} to add one`;
  const remainder = matches.length > names.length ? `${names.length} of ${matches.length}. Type to see others.` : "";
  summary.textContent = matches.length ? remainder : "No other LoRA matches.";
}

function setOpen(isOpen) {
  search.ariaExpanded = String(isOpen);
  if (!isOpen) search.value = ""; // Otherwise the query would look like a selection.
  activeIndex = options.scrollTop = 0;
  renderOptions();
}

function addLora(name) {
  selected.push({ name, scale: 1 });
  setOpen(false);
  render();
  notifyForm();
}

function createRow(lora) {
  const { name } = lora;
  const value = lora.scale ?? 1;
  const slider = createElement("input", { type: "range", ...SLIDER_RANGE, value, ariaLabel: `${name}, slider` });
  const scale = createElement("input", { value, placeholder: "1", autocomplete: "off", ariaLabel: `Scale of ${name}` });
  const remove = createElement("button", { type: "button", ariaLabel: `Remove ${name}` }, "×");
  slider.addEventListener("input", () => (lora.scale = parseValue((scale.value = slider.value))));
  scale.addEventListener("input", () => {
    lora.scale = scale.value.trim() ? parseValue(scale.value.trim().replace(",", ".")) : 1;
    slider.value = lora.scale;
  });
  remove.addEventListener("click", () => {
    selected = selected.filter((other) => other !== lora);
    search.focus();
    render();
    notifyForm();
  });
  const label = createElement("span", { className: "truncated", title: name }, name);
  return createElement("div", { className: "lora-row" }, label, slider, scale, remove);
}

function handleKey(event) {
  const offset = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const isPlainEnter = event.key === "Enter" && !(event.ctrlKey || event.metaKey || event.isComposing);
  if (offset && popup.hidden) setOpen(true);
  else if (offset) {
    activeIndex += offset;
    renderOptions();
    options.children[activeIndex]?.scrollIntoView({ block: "nearest" });
  } else if (isPlainEnter && search.ariaExpanded === "true") options.children[activeIndex]?.click();
  else if (event.key === "Escape" && search.ariaExpanded === "true") setOpen(false);
  else return;
  // Otherwise Enter would submit the form, and Escape would cancel the running requests.
  event.preventDefault();
  event.stopPropagation();
}

search.setAttribute("aria-controls", options.id);
search.addEventListener("keydown", handleKey);
search.addEventListener("click", () => setOpen(true));
search.addEventListener("blur", () => setOpen(false));
search.addEventListener("input", (event) => {
  event.stopPropagation(); // The query is not part of the request.
  setOpen(true);
});
popup.addEventListener("mousedown", (event) => event.preventDefault()); // Keep the focus in the search box.
setOpen(false);
