// Keeps the lists of models, LoRAs and ControlNets current, and loads a model when the user needs it.

import { fetchJson, RETRY_MS } from "./api.js";
import { setControlNetNames } from "./conditions.js";
import { $ } from "./dom.js";
import * as form from "./form.js";
import { setLoraNames } from "./loras.js";

let refreshCount = 0;
let appliedIndex = 0; // Responses can arrive out of order.
let pollTimer;

/** Resolves to the model cards, and passes the adapters' names to their controls. */
export async function fetchLists() {
  const { models } = await fetchJson("models");
  const fetchNames = async (path) => (await fetchJson(path))[path].map(({ name }) => name);
  const [loras, controlnets] = await Promise.all(["loras", "controlnets"].map(fetchNames));
  setLoraNames(loras);
  setControlNetNames(controlnets);
  return models;
}

/** Updates the lists, and repeats that while a model is loading. The next request reports an unreachable server. */
export async function refreshLists() {
  const refreshIndex = ++refreshCount;
  const models = await fetchLists().catch(() => []);
  if (refreshIndex > appliedIndex && models.length) {
    appliedIndex = refreshIndex;
    form.updateModelCards(models);
  }
  clearTimeout(pollTimer);
  if (form.getModelCards().some(({ state }) => state === "loading")) pollTimer = setTimeout(refreshLists, RETRY_MS);
}

/** Resolves once the form has the controls of the model `name`. A failed model is tried again. */
export async function loadModel(name, signal) {
  if (form.getModelCards().find((card) => card.name === name).state === "loaded") return;
  appliedIndex = refreshCount; // A list that is on its way has the earlier state.
  form.updateModelCards(form.getModelCards().map((card) => (card.name === name ? { name, state: "loading" } : card)));
  try {
    await fetchJson("models/load", { model: name }, signal);
  } finally {
    await refreshLists();
  }
}

export function refreshListsOnFocus() {
  addEventListener("focus", refreshLists);
  for (const selector of ["#field-model", "#field-loras"]) $(selector).addEventListener("focus", refreshLists);
}
