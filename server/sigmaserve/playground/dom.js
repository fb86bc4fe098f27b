// Users' text reaches the page only as text nodes and properties, never as markup.

export const $ = (selector) => document.querySelector(selector);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Shows a modal dialog, and resolves to the value of the button that closed it. */
export function showDialog(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

/** Upscales a small image with nearest-neighbor sampling, so that it is not blurred. */
export function pixelateIfSmall(image) {
  image.addEventListener("load", () => image.classList.toggle("pixelated", image.naturalWidth <= 256));
  return image;
}

/** Parses a boolean or a plain number. Other text stays a string, so that the server reports what is wrong. */
export function parseValue(text) {
  if (text === "true" || text === "false") return text === "true";
  const number = Number(text);
  return /^[-+.\de]+$/i.test(text) && Math.abs(number) <= Number.MAX_SAFE_INTEGER ? number : text;
}

export const omitKeys = (object, keys) =>
  Object.fromEntries(Object.entries(object).filter(([key]) => !keys.includes(key)));

/** Saves `getState()` in the tab's sessionStorage whenever the page is hidden. Returns the saved state, or null. */
export function persistState(name, getState) {
  const key = `sigmaserve-${name}:${location.pathname}`; // One origin may proxy several servers.
  document.addEventListener("visibilitychange", () => sessionStorage.setItem(key, JSON.stringify(getState())));
  return JSON.parse(sessionStorage.getItem(key));
}
