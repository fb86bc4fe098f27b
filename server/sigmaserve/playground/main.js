// The playground's entry point: it connects the form, the gallery and the dialogs.

import { editResult, openFiles, restoreSettings } from "./actions.js";
import { RETRY_MS, streamEvents } from "./api.js";
import { populateAxes, runComparison, validateAxes } from "./compare.js";
import { $, createElement, pixelateIfSmall, showDialog } from "./dom.js";
import * as editor from "./editor.js";
import { formatError } from "./errors.js";
import * as form from "./form.js";
import { formatLoras } from "./loras.js";
import { fetchLists, loadModel, refreshLists, refreshListsOnFocus } from "./models.js";
import { formatImageCount, getInputs, getRequest, schedulePreview } from "./request.js";
import { showCode } from "./snippets.js";
import { showError, showStatus } from "./status.js";
import { renderEvents, Tile } from "./tile.js";

const MAX_TILES = 256;
const MAX_COMPARISON_SEED = 1e6;
const COMPARISON_KEY = "comparison";
const LOAD_KEY = "load";
const controllers = new Map(); // The running tasks. The key is one of those two, or the JSON of a request.
let lastSeed;

function showView(name) {
  for (const choice of document.getElementsByName("view")) {
    choice.checked = choice.value === name;
    $(`#${choice.value}`).hidden = !choice.checked;
  }
}

/** Runs a task that the Cancel button aborts, and shows its result. It replaces a running task with the same key. */
async function runCancellable(key, task) {
  const controller = new AbortController();
  controllers.get(key)?.abort();
  controllers.set(key, controller);
  $("#cancel").disabled = false;
  showStatus("Working…");
  const [{ value: status, reason: error }] = await Promise.allSettled([task(controller.signal)]);
  if (controllers.get(key) !== controller) return;
  controllers.delete(key);
  $("#cancel").disabled = !controllers.size;
  if (controller.signal.aborted) showStatus("Cancelled");
  else if (error) showError(error);
  else if (!$("#error").textContent) showStatus(status); // An error from a later action stays in view.
}

/** Loads the selected model. Its controls decide what the request is, so `onLoaded` builds that afterwards. */
function startLoading(onLoaded) {
  const { name } = form.getModelCard();
  runCancellable(LOAD_KEY, async (signal) => {
    showStatus(`Loading ${name}…`);
    await loadModel(name, signal);
    if (onLoaded && form.getModelCard().name === name && isModelLoaded()) setTimeout(onLoaded);
    return `Loaded ${name}`;
  });
}

const isModelLoaded = () => form.getModelCard().state === "loaded";

function startGeneration() {
  if (!isModelLoaded()) return startLoading(startGeneration);
  const request = getRequest();
  const key = JSON.stringify(request);
  if (!controllers.has(key)) runCancellable(key, (signal) => generateImages(request, signal));
}

function startComparison() {
  if (!isModelLoaded()) return startLoading(startComparison);
  if (!validateAxes()) return;
  const request = getRequest();
  lastSeed = request.seed ??= Math.floor(Math.random() * MAX_COMPARISON_SEED);
  runCancellable(COMPARISON_KEY, (signal) => runComparison(request, signal));
}

async function generateImages(request, signal) {
  const source = getInputs();
  let tiles = [];
  const addTiles = ({ n, seed }) => {
    lastSeed = seed;
    tiles = Array.from({ length: n }, () => new Tile(source));
    showView("gallery");
    $("#gallery").prepend(...tiles.map((tile) => tile.element));
    for (const old of [...$("#gallery").children].slice(Math.max(MAX_TILES, n))) old.remove();
    tiles[0].element.scrollIntoView({ block: "nearest" });
    return tiles;
  };
  try {
    const { evaluations, timings } = await renderEvents(streamEvents(request, signal), addTiles);
    const flaggedCount = tiles.filter((tile) => !tile.parameters).length;
    const summary = `${formatImageCount(tiles.length - flaggedCount)} in ${(timings.compute_ms / 1000).toFixed(2)} s`;
    return `${summary}, at ${evaluations} evaluations${flaggedCount ? `; ${flaggedCount} flagged` : ""}`;
  } finally {
    for (const tile of tiles) if (tile.isPending) tile.element.remove();
  }
}

async function openImage({ image, parameters, hashes, source }) {
  const file = { name: `${parameters.seed}.${parameters.format}`, dataUrl: image.src };
  $("#viewer img").src = file.dataUrl;
  Object.assign($("#viewer a"), { href: file.dataUrl, download: file.name });
  const createEntry = ([name, value]) => {
    const text = ["loras", "controlnets"].includes(name) ? formatLoras(value) : String(value);
    return createElement("div", {}, createElement("dt", {}, name), createElement("dd", {}, text));
  };
  const size = { width: image.naturalWidth, height: image.naturalHeight };
  $("#viewer dl").replaceChildren(...Object.entries({ ...parameters, ...size }).map(createEntry));
  const choice = await showDialog($("#viewer"));
  if (choice === "restore") await restoreSettings({ parameters, ...hashes }, source);
  if (choice === "edit") await editResult(file);
  if (choice === "code") showCode(parameters, source);
}

function showFormCode() {
  const fields = form.getFields();
  const usesLastSeed = !("seed" in fields) && lastSeed !== undefined;
  if (usesLastSeed) fields.seed = lastSeed;
  fields.format ??= form.getModelCard().defaults.format ?? "png";
  showCode(fields, getInputs(), usesLastSeed ? `Seed ${lastSeed} is that of the last run.` : "");
}

function handleKey(event) {
  if ($("dialog[open]")) return;
  if (event.key === "Escape") cancelAll();
  if (event.key !== "Enter") return;
  const isShortcut = event.ctrlKey || event.metaKey;
  // A key that is held down would submit the form on each repeat.
  if (isShortcut || (event.repeat && !event.target.matches("textarea"))) event.preventDefault();
  if (isShortcut && !event.repeat) (event.target.closest("#axes") ? startComparison : startGeneration)();
}

function cancelAll() {
  for (const controller of controllers.values()) controller.abort();
}

function handleDrag(event) {
  const hasFiles = event.dataTransfer.types.includes("Files");
  document.body.classList.toggle("dragging", hasFiles && event.type === "dragover");
  if (!hasFiles) return;
  event.preventDefault();
  const { files } = event.dataTransfer;
  if (event.type !== "drop" || !files.length || $("#dropped").open) return;
  if (event.target.type === "file") Object.assign(event.target, { files }).dispatchEvent(new Event("change"));
  else openFiles([...files], { preferReferences: true });
}

function addListeners() {
  for (const [selector, start] of [
    ["#request", startGeneration],
    ["#axes", startComparison],
  ]) {
    $(selector).addEventListener("submit", (event) => {
      event.preventDefault();
      start();
    });
  }
  for (const button of [$("#generate"), $("#axes button")]) {
    button.addEventListener("click", (event) => event.detail > 1 && event.preventDefault()); // A double click.
  }
  $("#request").addEventListener("input", schedulePreview);
  $("#request").addEventListener("input", populateAxes);
  $("#load-model").addEventListener("click", () => startLoading());
  $("#cancel").addEventListener("click", cancelAll);
  $("#show-code").addEventListener("click", showFormCode);
  $("nav").addEventListener("change", ({ target }) => showView(target.value));
  $("#file").addEventListener("change", ({ target }) => {
    if (target.files[0]) openFiles([target.files[0]]);
    target.value = "";
  });
  addEventListener("open-image", ({ detail }) => openImage(detail));
  addEventListener("keydown", handleKey);
  for (const name of ["dragover", "dragleave", "drop"]) addEventListener(name, handleDrag);
  // Typed values survive a reload, but images and masks are too large for sessionStorage.
  addEventListener("beforeunload", (event) => (editor.getState().mask || $(".tile")) && event.preventDefault());
  pixelateIfSmall($("#viewer img"));
}

async function start() {
  let models;
  try {
    models = await fetchLists();
    if (!models.length) throw new Error("This server has no models yet. Add one to its --model-dir.");
  } catch (error) {
    $("#about").textContent = formatError(error);
    return setTimeout(start, error.status === 401 ? 0 : RETRY_MS);
  }
  addListeners();
  form.buildForm(models);
  refreshListsOnFocus();
  if (models.some(({ state }) => state === "loading")) refreshLists();
  $("#request").hidden = $("footer").hidden = false;
}

start();
