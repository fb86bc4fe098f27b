// Plots σ at each network evaluation, on a logarithmic scale.

import { $ } from "./dom.js";

const [LEFT, RIGHT, TOP, BOTTOM] = [34, 314, 8, 112];
const MAX_MARKERS = 60;

function createSvgElement(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

export function plotSigmas({ levels: sigmas, parameters }) {
  const logSigmas = sigmas.map(Math.log10);
  const [low, high] = [Math.floor(Math.min(-1, ...logSigmas)), Math.ceil(Math.max(1, ...logSigmas))];
  const y = (log) => BOTTOM - ((log - low) / (high - low)) * (BOTTOM - TOP);
  const points = logSigmas.map((log, index) => [
    LEFT + 6 + (index / Math.max(1, logSigmas.length - 1)) * (RIGHT - LEFT - 6),
    y(log),
  ]);
  const decades = Array.from({ length: high - low + 1 }, (_, index) => low + index);
  $("#sigma-plot svg").replaceChildren(
    ...decades.map((log) => createSvgElement("line", { class: "grid", x1: LEFT, x2: RIGHT, y1: y(log), y2: y(log) })),
    ...decades.map((log) => createSvgElement("text", { x: LEFT - 4, y: y(log) }, Number(`1e${log}`))),
    createSvgElement("polyline", { points: points.join(" ") }),
    ...(points.length <= MAX_MARKERS ? points.map(([cx, cy]) => createSvgElement("circle", { cx, cy, r: 2.5 })) : []),
  );
  const { plan, sampler, schedule } = parameters;
  const method = plan ? "a calibrated plan" : `${sampler} on ${schedule ?? "custom"} sigmas`;
  $("#sigma-plot figcaption").textContent = `σ at each of ${sigmas.length} evaluations: ${method}`;
}
