// The source image for img2img, and the inpainting mask that is painted over it.

import { $, createElement, pixelateIfSmall } from "./dom.js";

const MAX_MASK_SIDE = 1024;
const MASK_DISPLAY_COLOR = "#f0c"; // The server receives the mask in white.
const ARROW_KEY_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const [preview, canvas, brush] = [pixelateIfSmall($(".mask-editor img")), $(".mask-editor canvas"), $(".brush")];
const context = canvas.getContext("2d");
let brushPosition = [0.5, 0.5]; // As fractions of the width and the height.

// `image` is from `loadImage` in files.js, and `mask` is a data URL. The state is replaced, never modified.
let state = { image: null, mask: null, isEnabled: false };

export const getState = () => state;

/** Returns the source image and the mask that a request would use. Either may be absent. */
export const getSource = () => (state.isEnabled ? { image: state.image, mask: state.mask } : {});

/** Replaces the given properties of the state, and redraws the editor. */
export async function updateState(changes) {
  commitState(changes);
  const { image, mask, isEnabled } = state;
  $("#editor").hidden = !image;
  $("#use-source").checked = isEnabled;
  $("#editing").hidden = $(".mask-editor").inert = !isEnabled;
  if (!image) return;
  $("#source-name").textContent = image.name;
  preview.src = image.previewUrl;
  preview.style.aspectRatio = `${image.width} / ${image.height}`;
  const scale = Math.min(1, MAX_MASK_SIDE / Math.max(image.width, image.height));
  [canvas.width, canvas.height] = [image.width, image.height].map((side) => Math.max(1, Math.round(side * scale)));
  moveBrush([0.5, 0.5]);
  if (!mask) return;
  const maskImage = createElement("img", { src: mask });
  await maskImage.decode();
  if (state.mask === mask) drawInColor(context, maskImage, MASK_DISPLAY_COLOR);
}

function commitState(changes) {
  state = { ...state, ...changes };
  $("#request").dispatchEvent(new Event("input"));
}

/** Draws the alpha channel of `image` in `color`. */
function drawInColor(target, image, color) {
  target.save();
  target.drawImage(image, 0, 0);
  Object.assign(target, { globalCompositeOperation: "source-in", fillStyle: color });
  target.fillRect(0, 0, image.width, image.height);
  target.restore();
}

function commitMask() {
  const whiteMask = createElement("canvas", { width: canvas.width, height: canvas.height });
  drawInColor(whiteMask.getContext("2d"), canvas, "white");
  commitState({ mask: whiteMask.toDataURL() });
}

function moveBrush(position, { paint = false } = {}) {
  const previous = brushPosition;
  brushPosition = position.map((fraction) => Math.min(1, Math.max(0, fraction)));
  Object.assign(brush.style, {
    left: `${brushPosition[0] * 100}%`,
    top: `${brushPosition[1] * 100}%`,
    width: `${$("#brush").value}%`,
  });
  if (!paint) return;
  Object.assign(context, {
    strokeStyle: MASK_DISPLAY_COLOR,
    lineCap: "round",
    lineWidth: (canvas.width * $("#brush").value) / 100,
  });
  context.beginPath();
  // The offset draws a dot where a zero-length line would draw nothing.
  context.moveTo(previous[0] * canvas.width - 0.01, previous[1] * canvas.height);
  context.lineTo(brushPosition[0] * canvas.width, brushPosition[1] * canvas.height);
  context.stroke();
}

const getPointerPosition = (event) => [event.offsetX / canvas.clientWidth, event.offsetY / canvas.clientHeight];

canvas.addEventListener("pointerdown", (event) => {
  if (event.button !== 0) return;
  canvas.setPointerCapture(event.pointerId);
  moveBrush(getPointerPosition(event));
  moveBrush(brushPosition, { paint: true });
});
canvas.addEventListener("pointermove", (event) => {
  moveBrush(getPointerPosition(event), { paint: canvas.hasPointerCapture(event.pointerId) });
});
canvas.addEventListener("lostpointercapture", commitMask);
canvas.addEventListener("keydown", (event) => {
  const direction = ARROW_KEY_DIRECTIONS[event.key];
  if (!direction && event.key !== " ") return;
  event.preventDefault();
  const paint = !direction || event.shiftKey;
  moveBrush(
    brushPosition.map((fraction, axis) => fraction + 0.04 * (direction?.[axis] ?? 0)),
    { paint },
  );
  if (paint) commitMask();
});
