// Calls to the gateway. Every failure becomes an error whose message a person can read.

const TIMEOUT_MS = 10_000;

export class ApiError extends Error {
  constructor(message, status = 0, code = null) {
    super(message);
    Object.assign(this, { status, code });
  }

  // Whether only the connection failed, so that the request may still be running.
  get isTransient() {
    if (this.status) return this.status === 429 || this.status > 500;
    return !this.code || ["gateway_shutdown", "redis_unavailable"].includes(this.code);
  }
}

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// `crypto.randomUUID` exists only on localhost and over HTTPS.
export function randomId() {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export class Api {
  constructor(currentKey) {
    this.currentKey = currentKey;
  }

  get = async (path, timeoutMs = TIMEOUT_MS) => (await this.#fetch(path, { signal: AbortSignal.timeout(timeoutMs) })).json();

  isHealthy = () => this.get("health").then(() => true, () => false);

  // If the browser has no free connection, Stop gets the next one. It is sent even if the tab closes.
  stop = (id) => this.#fetch(`v1/requests/${id}/stop`, { method: "POST", priority: "high", keepalive: true });

  // `chat` and `resume` resolve to the reply's chunks, once the request is queued.
  chat = (body, signal) => this.#stream("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });

  // With a cache, the browser would hold back one tab's request until another's equal one had ended.
  resume = (id, eventId, signal) =>
    this.#stream(`v1/requests/${id}/events?last_event_id=${eventId}`, { signal, cache: "no-store", priority: "low" });

  #stream = async (path, options) => chunksOf(await this.#fetch(path, options));

  async #fetch(path, options = {}) {
    const headers = options.body ? { "Content-Type": "application/json" } : {};
    if (this.currentKey()) headers.Authorization = `Bearer ${this.currentKey()}`;
    const signal = options.signal ?? AbortSignal.timeout(TIMEOUT_MS);
    const response = await fetch(path, { ...options, headers, signal }).catch(() => null);
    if (!response) throw new ApiError("The server cannot be reached.");
    if (response.ok) return response;
    const body = await response.json().catch(() => null);
    const fallback = `The server answered ${response.status} ${response.statusText}`.trim() + ".";
    const message = response.status === 401 ? "The server needs a valid API key." : fallback;
    throw new ApiError(body?.error?.message ?? message, response.status, body?.error?.code);
  }
}

async function* chunksOf(response) {
  if (response.status === 204) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection was lost before the reply ended.");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error.message, 0, chunk.error.code);
      yield chunk;
    }
  }
}
