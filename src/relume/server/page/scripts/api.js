// The server's routes. Whatever goes wrong is thrown as a Failure.

import { recall, remember } from "./tab-storage.js";

const KIND_BY_CODE = {
  invalid_api_key: "key",
  context_length_exceeded: "context",
  model_not_found: "model",
  queue_full: "busy",
  generation_failed: "fault",
};
const KIND_BY_STATUS = {
  401: "key",
  413: "size",
  429: "busy",
  502: "unreachable",
  503: "unavailable",
  504: "unreachable",
};
// An error inside a stream has no status.
const KIND_BY_TYPE = { rate_limit_error: "busy", server_error: "fault" };

let key = recall("key") ?? "";

export class Failure extends Error {
  /** `kind` is a name in wording.js, and `detail` what the server said. */
  constructor(kind, detail = "") {
    super(detail);
    this.kind = kind;
  }
}

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value;
  remember("key", value);
}

export async function listModels(signal) {
  const response = await call("v1/models", { signal, cache: "no-store" });
  const body = await response.json().catch(() => null);
  if (!Array.isArray(body?.data)) throw new Failure("unreachable");
  return body.data;
}

/** Yields the chunks of an answer. */
export async function* streamChat(model, messages, signal) {
  const body = JSON.stringify({ model, messages, stream: true, stream_options: { include_usage: true } });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  try {
    for await (const line of linesOf(response)) {
      if (!line.startsWith("data:")) continue;
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw failureOf(chunk.error);
      yield chunk;
    }
  } catch (error) {
    if (error instanceof Failure) throw error;
  }
  throw new Failure("broken");
}

async function call(path, options) {
  // A header is bytes, and the server expects those of UTF-8.
  const keyBytes = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${keyBytes}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => null);
  if (!response) throw new Failure("unreachable");
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw failureOf(body?.error ?? {}, response.status);
}

function failureOf({ code, type, message }, status) {
  const kind = KIND_BY_CODE[code] ?? KIND_BY_STATUS[status] ?? KIND_BY_TYPE[type];
  return new Failure(kind ?? (status >= 500 ? "fault" : "refused"), message ?? `status ${status}`);
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}
