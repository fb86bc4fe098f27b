// The comparison grid: one seed, with one request field varying by row and another by column.

import { RETRY_MS, streamEvents } from "./api.js";
import { $, createElement, omitKeys, parseValue, persistState } from "./dom.js";
import { getSource } from "./editor.js";
import { formatError } from "./errors.js";
import { getFields, getModelCard } from "./form.js";
import { getLoraNames } from "./loras.js";
import { getInputs } from "./request.js";
import { renderEvents, Tile } from "./tile.js";

const CFG_FIELDS = ["negative_prompt", "guidance_rescale", "guidance_interval"];
const MAX_CELLS = 64;
const MAX_CONCURRENT_REQUESTS = 4; // A browser opens six connections to a host, and the form needs one.
const MAX_SUGGESTED_SCHEDULES = 4;
const MAX_SUGGESTED_LORAS = 3;
const NO_LORA = "(none)";
const SYMBOLS = { eta: "η", rho: "ρ", s_churn: "churn", lora: "LoRA", lora_scale: "LoRA scale" };
const axes = $("#axes").elements;

// What the user chose: the field of each axis, and the typed values of each field.
const selection = persistState("axes", () => selection) ?? { row: "eta", column: "steps", values: {} };

/** Returns the suggested values of each field that can vary together with `otherField`. */
function getSuggestedValues(otherField) {
  const { samplers, schedules, fields, limits } = getModelCard();
  // If `otherField` is an option of some samplers or schedules, only those can be used.
  const filterChoices = (optionsByChoice) => {
    const choices = Object.keys(optionsByChoice);
    const supporting = choices.filter((choice) => optionsByChoice[choice].includes(otherField));
    return supporting.length ? supporting : choices;
  };
  const hasOption = (optionsByChoice, name) =>
    filterChoices(optionsByChoice).some((choice) => optionsByChoice[choice].includes(name));
  const selectedLoras = getFields().loras?.map(({ name }) => name);
  const loraNames = selectedLoras ?? getLoraNames().slice(0, MAX_SUGGESTED_LORAS);
  const suggested = {
    ...(hasOption(samplers, "eta") && { eta: [0, 0.5, 1] }),
    ...(hasOption(samplers, "s_churn") && { s_churn: [0, 5, 20] }),
    schedule: filterChoices(schedules).slice(0, MAX_SUGGESTED_SCHEDULES),
    sampler: filterChoices(samplers),
    steps: [...new Set([5, 10, 20, 50].map((steps) => Math.min(steps, limits.max_steps)))],
    ...(hasOption(schedules, "rho") && { rho: [2, 7, 20] }),
    ...(fields.includes("guidance") && { guidance: [1, 3, 7] }),
    ...(getSource().image && { strength: [0.3, 0.5, 0.7] }),
    blend: [0, 0.25, 0.5, 0.75, 1],
    ...(loraNames.length && { lora: [NO_LORA, ...loraNames] }),
    ...((selectedLoras || otherField === "lora") && { lora_scale: [0.25, 0.5, 0.75, 1] }),
  };
  return omitKeys(suggested, [otherField]);
}

/** Offers the fields that apply to the model and the source image. The rows determine what the columns can be. */
export function populateAxes() {
  const chooseField = (axis, otherField) => {
    const names = Object.keys(getSuggestedValues(otherField));
    const select = axes[`${axis}Field`];
    select.replaceChildren(...names.map((name) => new Option(SYMBOLS[name] ?? name, name)));
    return (select.value = [selection[axis], axis === "column" && "steps", ...names].find((n) => names.includes(n)));
  };
  const rowField = chooseField("row");
  const columnField = chooseField("column", rowField);
  const getText = (field, otherField) => selection.values[field] ?? getSuggestedValues(otherField)[field].join(", ");
  axes.rowValues.value = getText(rowField, columnField);
  axes.columnValues.value = getText(columnField, rowField);
}

for (const axis of ["row", "column"]) {
  const [field, values] = [axes[`${axis}Field`], axes[`${axis}Values`]];
  values.addEventListener("input", () => (selection.values[field.value] = values.value));
  field.addEventListener("change", () => {
    selection[axis] = field.value;
    populateAxes();
  });
}

function readAxis(axis) {
  const name = axes[`${axis}Field`].value;
  const isLora = name === "lora"; // A name may contain spaces, or look like a number.
  const values = axes[`${axis}Values`].value.trim().split(isLora ? /\s*[,;]\s*/ : /[\s,;]+/);
  return values.filter(Boolean).map((text) => ({
    title: `${SYMBOLS[name] ?? name} ${text}`,
    fields: { [name]: isLora ? text : parseValue(text) },
  }));
}

/** Returns whether the grid has a valid size, and otherwise shows an error. */
export function validateAxes() {
  const cellCount = readAxis("row").length * readAxis("column").length;
  const isValid = cellCount >= 1 && cellCount <= MAX_CELLS;
  $("#axes-error").textContent = isValid ? "" : `These values give ${cellCount} images. Use 1 to ${MAX_CELLS}.`;
  return isValid;
}

/** Returns the request with `overrides` applied, and without the fields that conflict with them. */
function applyOverrides(request, { lora, lora_scale, ...overrides }) {
  const fields = { ...request, ...overrides };
  // `lora` replaces the selected LoRAs by one, and `lora_scale` replaces every scale.
  if (lora) fields.loras = lora === NO_LORA ? [] : [request.loras?.find(({ name }) => name === lora) ?? { name: lora }];
  if (lora_scale !== undefined) fields.loras = fields.loras?.map(({ name }) => ({ name, scale: lora_scale }));
  if (["steps", "schedule", "rho"].some((name) => name in overrides)) delete fields.sigmas;
  for (const [kind, optionsByChoice] of [
    ["sampler", getModelCard().samplers],
    ["schedule", getModelCard().schedules],
  ]) {
    const options = Object.values(optionsByChoice).flat();
    const overridden = options.filter((name) => name in overrides);
    const supportsOverrides = (choice) => overridden.every((name) => optionsByChoice[choice].includes(name));
    if (!(kind in overrides) && overridden.length && !(fields[kind] && supportsOverrides(fields[kind]))) {
      fields[kind] = Object.keys(optionsByChoice).find(supportsOverrides);
    }
    for (const name of options)
      if (!(name in overrides) && !optionsByChoice[fields[kind]]?.includes(name)) delete fields[name];
  }
  return fields;
}

/** Yields a cell's events. It retries a 429, and omits the fields of CFG where the cell's guidance disables it. */
async function* streamCell(fields, signal) {
  try {
    yield* streamEvents(fields, signal);
  } catch (error) {
    if (error.status === 429) {
      await new Promise((resolve) => {
        setTimeout(resolve, RETRY_MS);
        signal.addEventListener("abort", resolve);
      });
      yield* streamCell(fields, signal);
    } else if (CFG_FIELDS.includes(error.param) && error.code === "conflict") {
      yield* streamCell(omitKeys(fields, CFG_FIELDS), signal);
    } else throw error;
  }
}

/** Runs `request`, which must have a seed, once for each cell. Resolves to the status text. */
export async function runComparison(request, signal) {
  const [rows, columns] = [readAxis("row"), readAxis("column")];
  const hasBlendAxis = [axes.rowField.value, axes.columnField.value].includes("blend");
  const blendSeed = request.blend_seed ?? (hasBlendAxis ? Number(request.seed === 0) : undefined);
  const cells = [];
  const createCell = (row, column) => {
    cells.push({
      tile: new Tile(getInputs()),
      fields: applyOverrides({ ...request, blend_seed: blendSeed, n: 1 }, { ...row.fields, ...column.fields }),
    });
    return createElement("td", {}, cells.at(-1).tile.element);
  };
  const createHeading = ({ title }, scope) => createElement("th", { scope }, title);
  $("#comparison table").replaceChildren(
    createElement("tr", {}, createElement("td"), ...columns.map((column) => createHeading(column, "col"))),
    ...rows.map((row) =>
      createElement("tr", {}, createHeading(row, "row"), ...columns.map((column) => createCell(row, column))),
    ),
  );
  cells[0].tile.element.scrollIntoView({ block: "nearest" });

  const remainingCells = cells.values();
  const runWorker = async () => {
    for (const { tile, fields } of remainingCells) {
      await renderEvents(streamCell(fields, signal), () => [tile]).catch((error) => {
        if (tile.isPending) tile.fail(signal.aborted ? "Cancelled" : formatError(error));
      });
    }
  };
  await Promise.all(Array.from({ length: MAX_CONCURRENT_REQUESTS }, runWorker));
  signal.throwIfAborted();
  const failedCount = cells.filter(({ tile }) => !tile.parameters).length;
  const seeds = `seed ${request.seed}${blendSeed === undefined ? "" : `, blended toward seed ${blendSeed}`}`;
  if (failedCount === cells.length) throw new Error(`The comparison failed. ${cells[0].tile.caption.textContent}`);
  return failedCount ? `${failedCount} of ${cells.length} images failed at ${seeds}` : `Compared at ${seeds}`;
}
