// One reply under way. It fills in its message, which is stored with the chat:
//
//   content   the text
//   origins   [origin, length] for each token, in order
//   figures   firstTokenMs, tokens, tokensPerSecond, drafted, accepted
//   finish    stop, length, abort or error; absent if the page closed first
//   error     what went wrong

import { randomId } from "./api.js";

const QUEUE_POLL_MS = 400;
// After Stop, the stream is left open this long for its last chunk, which has the figures.
const STOP_PATIENCE_MS = 5000;
// The request outlives its connection by this long, so the page can come back to it.
const GRACE_SECONDS = 20;
const RETRY_MS = 500;

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export class Reply {
  message = { role: "assistant", content: "", origins: [], figures: {} };
  progress = "Sending…";
  id = `chatcmpl-${randomId()}`;
  eventId = "";
  #connection = new AbortController();
  #sentAt = performance.now();
  #isResumed = false; // after a resume, this tab's clock cannot time the reply

  constructor(api, onChange) {
    this.api = api;
    this.onChange = onChange;
  }

  // Sends the request and reads the reply. Resolves to the error that ended it, or null.
  run(fields) {
    const ours = { stream: true, token_origins: true, request_id: this.id, grace_seconds: GRACE_SECONDS };
    return this.#end(async () => this.#read(await this.api.chat({ ...fields, ...ours }, this.#connection.signal)));
  }

  // Like `run`, for a reply that this tab was reading before it loaded the page again.
  resume({ id, eventId }, message = this.message) {
    Object.assign(this, { id, eventId, message, progress: "Reconnecting…" });
    return this.#end(async () => this.#read(await this.#reconnect()));
  }

  // Ends the text at once and calls Stop: a mere disconnect frees the slot only after the grace.
  async stop() {
    this.message.finish ??= "abort";
    setTimeout(() => this.#connection.abort(), STOP_PATIENCE_MS);
    // A 404 may mean that Stop has arrived before the request.
    for (const deadline = performance.now() + STOP_PATIENCE_MS; performance.now() < deadline; ) {
      if (await this.api.stop(this.id).catch(() => null)) return;
      await pause(RETRY_MS / 5);
    }
  }

  async #end(read) {
    this.#followQueue();
    try {
      await read();
    } catch (error) {
      this.#connection.abort();
      if (this.message.finish) return null;
      Object.assign(this.message, { finish: "error", error: error.message });
      return error;
    }
    return null;
  }

  async #read(chunks) {
    for (;;) {
      try {
        for await (const chunk of chunks) this.#take(chunk);
        return;
      } catch (error) {
        if (!error.isTransient || this.message.finish) throw error;
        await pause(RETRY_MS);
        chunks = await this.#reconnect().catch(() => Promise.reject(error));
      }
    }
  }

  async #reconnect() {
    this.#isResumed = true;
    for (const deadline = performance.now() + 1000 * GRACE_SECONDS; ; await pause(RETRY_MS)) {
      try {
        return await this.api.resume(this.id, this.eventId, this.#connection.signal);
      } catch (error) {
        if (!error.isTransient || this.message.finish || performance.now() > deadline) throw error;
      }
    }
  }

  #take({ choices: [choice], timings, event_id: eventId }) {
    const { message } = this;
    this.eventId = eventId;
    if (choice && !message.finish) {
      if (choice.origins) this.#add(choice.origins);
      if (choice.finish_reason) message.finish = choice.finish_reason;
    }
    if (timings && message.content) {
      Object.assign(message.figures, {
        tokensPerSecond: timings.predicted_per_second,
        drafted: timings.draft_n,
        accepted: timings.draft_n_accepted,
      });
    }
    this.onChange();
  }

  #add(tokens) {
    const { message } = this;
    const { figures, origins } = message;
    for (const { origin, text } of tokens) {
      message.content += text;
      origins.push([origin, text.length]);
    }
    figures.tokens = origins.length;
    if (this.#isResumed) return;
    const elapsed = performance.now() - this.#sentAt;
    figures.firstTokenMs ??= elapsed;
    const seconds = (elapsed - figures.firstTokenMs) / 1000;
    if (seconds > 0.5) figures.tokensPerSecond = (origins.length - 1) / seconds;
  }

  async #followQueue() {
    for (;;) {
      await pause(QUEUE_POLL_MS);
      if (this.message.content || this.message.finish) return;
      const status = await this.api.get(`v1/requests/${this.id}`).catch(() => null);
      if (status?.queue_position) this.progress = `Number ${status.queue_position} in the queue…`;
      else if (status?.state === "running") this.progress = "Reading the prompt…";
      this.onChange();
    }
  }
}
