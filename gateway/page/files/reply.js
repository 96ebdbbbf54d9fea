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

export class Reply {
  message = { role: "assistant", content: "", origins: [], figures: {} };
  progress = "Sending…";
  #id = `chatcmpl-${randomId()}`;
  #connection = new AbortController();
  #sentAt = performance.now();

  constructor(api, onChange) {
    this.api = api;
    this.onChange = onChange;
  }

  // Returns the error that ended it, if one did.
  async run(fields) {
    const body = { ...fields, stream: true, token_origins: true, request_id: this.#id };
    this.#followQueue();
    try {
      for await (const chunk of this.api.chat(body, this.#connection.signal)) this.#take(chunk);
    } catch (error) {
      this.#connection.abort();
      if (this.message.finish) return null;
      Object.assign(this.message, { finish: "error", error: error.message });
      return error;
    }
    return null;
  }

  // The text stops at once. If the stop route fails, closing the connection frees the slot too.
  stop() {
    this.message.finish ??= "abort";
    const disconnect = () => this.#connection.abort();
    this.api.stop(this.#id).catch(disconnect);
    setTimeout(disconnect, STOP_PATIENCE_MS);
  }

  #take({ choices: [choice], timings }) {
    const { message } = this;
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
    const elapsed = performance.now() - this.#sentAt;
    figures.firstTokenMs ??= elapsed;
    figures.tokens = origins.length;
    const seconds = (elapsed - figures.firstTokenMs) / 1000;
    if (seconds > 0.5) figures.tokensPerSecond = (origins.length - 1) / seconds;
  }

  async #followQueue() {
    for (;;) {
      await new Promise((resolve) => setTimeout(resolve, QUEUE_POLL_MS));
      if (this.message.content || this.message.finish) return;
      const status = await this.api.get(`v1/requests/${this.#id}`).catch(() => null);
      if (status?.queue_position) this.progress = `Number ${status.queue_position} in the queue…`;
      else if (status?.state === "running") this.progress = "Reading the prompt…";
      this.onChange();
    }
  }
}
