// The HTTP and SSE client.

import { $, showDialog } from "./dom.js";

export const RETRY_MS = 2000;
const RETRYABLE_STATUSES = [429, 502, 503];
const API_KEY_STORAGE_KEY = "sigmaserve-key";
let pendingKeyPrompt = null;

export class ApiError extends Error {
  constructor({ message, param, code }, status) {
    super(message);
    Object.assign(this, { param, code, status, isRetryable: RETRYABLE_STATUSES.includes(status) });
  }
}

export const hasApiKey = () => sessionStorage.getItem(API_KEY_STORAGE_KEY) !== null;

/** Keeps an integer above 2^53 as a string, which the server also accepts, because a Number would round it. */
export function parseJson(text) {
  return JSON.parse(text, (_, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && context ? context.source : value,
  );
}

export async function fetchJson(path, fields, signal) {
  return parseJson(await (await sendRequest(path, fields, signal)).text());
}

/** Yields [name, data] for each server-sent event of a streaming request. */
export async function* streamEvents(fields, signal) {
  const response = await sendRequest("generate", { ...fields, stream: true }, signal);
  let name;
  for await (const line of readLines(response.body)) {
    // The server sends each event as one `event` line and one `data` line. Comments and blank lines match neither.
    if (line.startsWith("event:")) name = line.slice("event:".length).trim();
    if (!line.startsWith("data:")) continue;
    const data = parseJson(line.slice("data:".length));
    if (name === "error") throw new ApiError(data.error);
    yield [name, data];
    if (name === "done") return;
  }
  signal.throwIfAborted();
  throw new ApiError({ message: "The connection closed before all images arrived." });
}

/** Yields each complete line, until the stream ends or fails. A line can be tens of megabytes, and is scanned once. */
async function* readLines(stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  for (let partialLine = "", chunk; (chunk = await reader.read().catch(() => null))?.value !== undefined;) {
    const lines = chunk.value.split("\n");
    lines[0] = partialLine + lines[0];
    partialLine = lines.pop();
    yield* lines;
  }
}

async function sendRequest(path, fields, signal) {
  const headers = { "Content-Type": "application/json" };
  if (hasApiKey()) headers.Authorization = `Bearer ${sessionStorage.getItem(API_KEY_STORAGE_KEY)}`;
  const body = fields && JSON.stringify(fields);
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body, signal }).catch((error) => {
    throw signal?.aborted ? error : new ApiError({ message: "The server cannot be reached." }, 503);
  });
  if (response.ok) return response;
  if (response.status === 401 && (await (pendingKeyPrompt ??= promptForApiKey())))
    return sendRequest(path, fields, signal);
  const errorBody = await response.json().catch(() => ({}));
  throw new ApiError(
    errorBody.error ?? { message: `The server responded with status ${response.status}.` },
    response.status,
  );
}

async function promptForApiKey() {
  $("#key .error").textContent = hasApiKey() ? "That key was not accepted." : "";
  const isSubmitted = await showDialog($("#key"));
  if (isSubmitted) sessionStorage.setItem(API_KEY_STORAGE_KEY, $("#key input").value.trim());
  $("#key input").value = "";
  pendingKeyPrompt = null;
  return isSubmitted;
}
