// The result of the user's last action, in the footer, which is always in view.

import { $ } from "./dom.js";
import { formatError } from "./errors.js";
import { showFieldError } from "./form.js";

export function showStatus(text) {
  $("#status").textContent = text;
  $("#error").textContent = "";
}

/** Shows `error` beside its field and scrolls to it. An error with no visible field goes in the footer. */
export function showError(error, imageName) {
  showStatus("");
  const field = error.param && error.param !== "image" && showFieldError(error);
  if (field) field.scrollIntoView({ block: "nearest" });
  else $("#error").textContent = formatError(error, imageName);
}
