// Rewrites the API's error messages for the page: fields have their labels, and advice for API clients is removed.

import { ApiError } from "./api.js";
import { FIELDS, getLabel } from "./fields.js";

const MESSAGE_BY_STATUS = {
  401: "This server needs an API key. Try again to enter it.",
  408: "The upload timed out. Try again, or use a smaller image.",
  429: "The server is busy. Try again in a moment.",
  502: "The server cannot be reached.",
};

const REPLACEMENTS = [
  [/ \(\w+: .*\)$/, ""], // The field's description from the schema.
  [/ Send the file's .*/, ""],
  [/ GET \/\w+ lists .*/, ""],
  [/^controlnets\[(\d)\] must be an object.*/, (_, index) => `ControlNet ${Number(index) + 1} needs a control image.`],
  [/^controlnets\[(\d)\]\.(\w+)(?:=\S*)?/, (_, index, key) => `The ${key} of ControlNet ${Number(index) + 1}`],
  [/^In controlnets, /, "The interval "],
  [/^reference_images\[(\d+)\]/, (_, index) => `Reference image ${Number(index) + 1}`],
  [/^reference_images has/, "The list of references has"],
  [/^loras\[(\d)\]\.scale\S*/, (_, index) => `The scale of LoRA ${Number(index) + 1}`],
  [/should be a valid integer.*/, "must be a whole number."],
  [/should be a (?:valid|finite) number.*/, "must be a number."],
  [/should be greater than or equal to/, "must be at least"],
  [/should be less than or equal to/, "must be at most"],
  [/\bmax_\w+_mb=([\d.]*\d)/, "the limit of $1 MB"],
  [/\bmax_\w+=/, "the limit of "],
  [/^A body of \d+ bytes|^The body\b/, "The upload"],
  [/^(\w+)=(\S+) (?=must|should)/, (_, name, value) => `${getLabel(name)} is ${value}, but `],
  [/^n=(\S+) exceeds/, "$1 images exceed"],
  // A name without an underscore may be an ordinary word, unless it starts the message or precedes a value.
  [/^\w+\b=?|\b\w+=|\b\w+_\w+\b/g, (text) => replaceFieldName(text)],
];

function replaceFieldName(text) {
  const name = text.replace("=", "");
  return Object.hasOwn(FIELDS, name) ? getLabel(name) + (text === name ? "" : " ") : text;
}

/** Returns the text to show for `error`. `imageName` is what to call the request's `image` field. */
export function formatError(error, imageName = "The source image") {
  if (!(error instanceof ApiError)) return error.message;
  if (error.code === "model_not_found") return "The server no longer has this model. Reload the page.";
  if (error.status in MESSAGE_BY_STATUS) return MESSAGE_BY_STATUS[error.status];
  if (error.status === 413 && !error.code) return `${imageName} is too large for the proxy in front of this server.`;
  const message = REPLACEMENTS.reduce((text, replacement) => text.replace(...replacement), error.message);
  return message.replace(/^image\b/, () => imageName).replace(/^mask\b/, "The mask");
}
