// The request that the form and the editor describe, and the preview of what the server would make of it.

import { fetchJson, RETRY_MS } from "./api.js";
import { getConditions } from "./conditions.js";
import { $ } from "./dom.js";
import { getSource } from "./editor.js";
import { formatError } from "./errors.js";
import { getLabel, SECTIONS } from "./fields.js";
import * as form from "./form.js";
import { formatLoras } from "./loras.js";
import { plotSigmas } from "./plot.js";

const DEBOUNCE_MS = 120;
const MESSAGE_BY_STATE = {
  unloaded: "The model loads on first use. Its other settings appear then.",
  loading: "The model is loading…",
  removed: "The server no longer has this model.",
};
let resolveController, debounceTimer;

export const getStem = (filename) => filename.replace(/\.\w+$/, "");
export const formatImageCount = (count) => (count === 1 ? "1 image" : `${count} images`);

/** Returns the `image`, `mask`, `references` and `controlnets` that a request would use. */
export const getInputs = () => ({ ...getSource(), ...getConditions() });

export const getRequest = () => ({ ...form.getFields(), ...getInputFields(getInputs(), ({ dataUrl }) => dataUrl) });

/** Returns the request fields of `inputs`, with `encode({ name, dataUrl })` for each file. */
export function getInputFields({ image, mask, references, controlnets }, encode) {
  const encodeControlNet = (entry) => ({ ...entry, image: entry.image && encode(entry.image) });
  return {
    ...(image && { image: encode(image) }),
    ...(mask && { mask: encode({ name: `${getStem(image.name)}-mask.png`, dataUrl: mask }) }),
    ...(references.length && { reference_images: references.map(encode) }),
    ...(controlnets.length && { controlnets: controlnets.map(encodeControlNet) }),
  };
}

/** Updates the preview once the input pauses. */
export function schedulePreview() {
  clearTimeout(debounceTimer);
  resolveController?.abort();
  debounceTimer = setTimeout(updatePreview, DEBOUNCE_MS);
}

/** Posts the request to /resolve, which returns the defaults and validates each field as it is typed. */
async function updatePreview() {
  const { signal } = (resolveController = new AbortController());
  const card = form.getModelCard();
  const isLoaded = card.state === "loaded";
  const details = isLoaded ? `${card.devices.join(", ")} · ${card.precision}` : card.state;
  $("#about").textContent = `${card.name} · ${details}`;
  $("#load-model").hidden = !["unloaded", "failed"].includes(card.state);
  $("#sigma-plot").hidden = !isLoaded;
  if (!isLoaded) {
    // /resolve would load the model, and browsing the list would evict the others.
    form.showFieldError(null);
    return showOutput(card.error ?? MESSAGE_BY_STATE[card.state], ["unloaded", "loading"].includes(card.state));
  }
  try {
    const resolved = await fetchJson("resolve", getRequest(), signal);
    form.showFieldError(null);
    form.showResolved(resolved.parameters);
    plotSigmas(resolved);
    showOutput(describeOutput(resolved.parameters), true);
  } catch (error) {
    if (signal.aborted) return;
    if (error.isRetryable) debounceTimer = setTimeout(updatePreview, RETRY_MS);
    showOutput(form.showFieldError(error) ? `No output: check ${getLabel(error.param)}.` : formatError(error), false);
  }
}

function showOutput(text, isValid) {
  $("#output").textContent = text;
  $("#output").classList.toggle("error", !isValid);
  $("#sigma-plot").classList.toggle("stale", !isValid);
}

/** Returns the output size, and the settings that may be collapsed or scrolled out of view. */
function describeOutput(parameters) {
  const { image, mask, references } = getInputs();
  const { width, height } = "width" in parameters ? parameters : image; // The server omits a source image's size.
  const moreSettings = Object.entries(form.getFields()).filter(([name]) => name in SECTIONS.more);
  return [
    `Output: ${formatImageCount(parameters.n)}, ${width}×${height}`,
    ...(image ? [`${mask ? "inpainting" : "img2img"} at strength ${parameters.strength}`] : []),
    ...(references.length ? [`References: ${references.length}`] : []),
    ...(parameters.controlnets ? [`ControlNets: ${formatLoras(parameters.controlnets)}`] : []),
    ...(parameters.loras ? [`LoRAs: ${formatLoras(parameters.loras)}`] : []),
    ...moreSettings.map(([name, value]) => `${getLabel(name)}: ${Array.isArray(value) ? "set" : value}`),
  ].join(" · ");
}
