// A tile shows one image: first its previews, then the final file.

import { createElement, pixelateIfSmall } from "./dom.js";
import { formatLoras } from "./loras.js";

export class Tile {
  /**
   * A click on a finished tile dispatches an `open-image` event on the window.
   * `source` has the request's input images, which the tile keeps so that they can be restored.
   */
  constructor(source) {
    this.source = source;
    this.image = pixelateIfSmall(createElement("img", { alt: "" }));
    this.button = createElement("button", { type: "button", disabled: true, ariaLabel: "Waiting" }, this.image);
    this.progressBar = createElement("progress");
    this.caption = createElement("figcaption", {}, "Waiting…");
    this.element = createElement("figure", { className: "tile pending" }, this.button, this.progressBar, this.caption);
    this.button.addEventListener("click", () => dispatchEvent(new CustomEvent("open-image", { detail: this })));
  }

  showProgress({ step, total, preview }) {
    Object.assign(this.progressBar, { max: total, value: step });
    this.caption.textContent = `Step ${step} of ${total}`;
    if (preview) this.image.src = `data:image/png;base64,${preview}`;
  }

  finish({ b64, seed }, { parameters, lora_hashes, controlnet_hashes }) {
    if (!b64) return this.fail("The safety checker flagged this image.");
    this.parameters = { ...parameters, seed, n: 1 };
    this.hashes = { lora_hashes, controlnet_hashes };
    this.image.src = `data:image/${parameters.format};base64,${b64}`;
    const lines = [parameters.prompt, formatLoras(parameters.loras ?? [])].filter(Boolean);
    this.#markDone([...lines, `seed ${seed}`].join(" · "));
    const createLine = (text) => createElement("span", { className: "truncated", title: text }, text);
    this.caption.replaceChildren(`seed ${seed}`, ...lines.map(createLine));
    this.button.disabled = false;
  }

  fail(message) {
    this.#markDone(message);
    this.caption.className = "error";
  }

  get isPending() {
    return this.element.classList.contains("pending");
  }

  #markDone(caption) {
    this.caption.textContent = this.button.ariaLabel = caption;
    this.element.classList.remove("pending");
    this.progressBar.remove();
  }
}

/** Renders a request's events on the tiles from `createTiles(parameters)`. Resolves to the data of the `done` event. */
export async function renderEvents(events, createTiles) {
  let description, tiles;
  for await (const [name, data] of events) {
    if (name === "done") return data;
    if (name === "queued") {
      description = data;
      tiles = createTiles(description.parameters);
      continue;
    }
    const tile = tiles[Number(BigInt(data.seed) - BigInt(description.parameters.seed))];
    if (name === "progress") tile.showProgress(data);
    else tile.finish(data, description);
  }
}
