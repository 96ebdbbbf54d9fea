// Reads one reply, in any tab and across lost connections. It fills in the reply's message:
//
//   content    the text
//   origins    [origin, length] for each token, in order
//   figures    firstTokenMs, tokens, tokensPerSecond, drafted, accepted
//   request    id, sentAt, and the eventId that the text has reached
//   finish     stop, length, abort or error; absent while it is under way
//   error      what went wrong
//   isOutage   whether the whole server was unavailable then

import { ApiError, pause, randomId } from "./api.js";
import { endReading, mayKeepStream, startReading } from "./tabs.js";
import { isUnderWay } from "./tree.js";

const STATUS_POLL_MS = 400;
const QUIET_MS = 3000; // after this long without text, the server is asked, and has as long to answer
// After Stop, the stream is left open this long for its last chunk, which has the figures.
const STOP_PATIENCE_MS = 5000;
// The request outlives its connection by this long, so the page can come back to it.
const GRACE_SECONDS = 20;
const RETRY_MS = 500;
// A reply that may not keep a stream open reads for one turn, and leaves the connection to others.
const TURN_MS = 200;
const BETWEEN_TURNS_MS = 1000;
// A page that finds an unsent request sends it, unless it is older than this.
const RESEND_WITHIN_MS = 60_000;
const MODEL_STATES = { downloading: "Downloading", waiting: "Waiting for memory to load", loading: "Loading" };
const LOST = "The connection was lost, and the server no longer has the rest of this reply.";

export function newReply() {
  const request = { id: `chatcmpl-${randomId()}`, eventId: "", sentAt: Date.now() };
  return { role: "assistant", content: "", origins: [], figures: {}, request };
}

export class Reply {
  progress = "Sending…";
  prefilled = null; // the share of the prompt that a worker has read, once it says
  isReconnecting = false;
  since = Date.now();
  #connection = new AbortController();
  #isStreaming = false;
  #isStopped = false;
  #sentAt = null; // null once this tab's clock cannot time the reply
  #heardAt = performance.now();

  // `chat` has the `api`, `isOpen`, `requestFor` and `onProgress` that a reply needs.
  constructor(message, chat) {
    Object.assign(this, { message, chat, api: chat.api, id: message.request.id });
  }

  get isWatched() {
    return this.chat.isOpen && !document.hidden;
  }

  // Reads the reply to its end, after sending its request if it `isNew`. Resolves to the error that
  // ended it, or null.
  async read(isNew) {
    startReading(this);
    this.#watchStatus();
    try {
      await this.#readAcrossConnections(isNew);
      if (isUnderWay(this.message)) this.message.finish = "stop";
      return null;
    } catch (error) {
      error.isOutage = error.status >= 500 && !(await this.api.isHealthy());
      if (!isUnderWay(this.message)) return null;
      Object.assign(this.message, { finish: "error", error: error.message, isOutage: error.isOutage });
      return error;
    } finally {
      this.#connection.abort();
      endReading(this);
    }
  }

  // Ends the text at once and calls Stop: a mere disconnect frees the slot only after the grace.
  async stop() {
    if (this.#isStopped) return;
    this.#isStopped = true;
    if (isUnderWay(this.message)) this.message.finish = "abort";
    // A request that still waits for its headers has no figures, and Stop may need its connection.
    setTimeout(() => this.#connection.abort(), this.#isStreaming ? STOP_PATIENCE_MS : 0);
    // A 404 may mean that Stop has arrived before the request.
    for (const deadline = performance.now() + STOP_PATIENCE_MS; performance.now() < deadline; ) {
      if (await this.api.stop(this.id).catch(() => null)) return;
      await pause(RETRY_MS / 5);
    }
  }

  // Gives up the stream after one turn, if too many are open.
  shareConnection() {
    if (!this.#isStreaming || mayKeepStream(this)) return;
    const connection = this.#connection;
    setTimeout(() => mayKeepStream(this) || connection.abort("turn"), TURN_MS);
  }

  // It never gives up on a server that cannot be reached: only the server knows how the reply ended.
  async #readAcrossConnections(mustSend) {
    const { content, request } = this.message;
    let mayResend = !content && Date.now() - request.sentAt < RESEND_WITHIN_MS;
    if (mustSend) this.#sentAt = performance.now();
    else this.progress = "Connecting…";
    while (isUnderWay(this.message)) {
      const isSending = mustSend;
      mustSend = false;
      try {
        const chunks = await this.#connect(isSending);
        mayResend = false;
        for await (const chunk of chunks) this.#take(chunk);
        return;
      } catch (error) {
        const isTurnOver = this.#connection.signal.reason === "turn";
        this.#connection.abort();
        this.#isStreaming = false;
        this.#sentAt = null;
        if (error.code === "request_id_in_use") continue; // an earlier try, or another tab's, has arrived
        if (isSending && error.status) throw Object.assign(error, { isRefusal: error.status < 500 });
        if (error.status === 404 && !mayResend) throw new ApiError(LOST);
        if (error.status === 404) mustSend = true;
        else if (!error.isTransient) throw error;
        this.isReconnecting = !isTurnOver && !mustSend;
        this.chat.onProgress();
        await pause(isTurnOver ? BETWEEN_TURNS_MS : RETRY_MS);
      }
    }
  }

  async #connect(isSending) {
    const { signal } = (this.#connection = new AbortController());
    const shown = { token_origins: true, return_progress: true };
    const ours = { stream: true, ...shown, request_id: this.id, grace_seconds: GRACE_SECONDS };
    const chunks = await (isSending
      ? this.api.chat({ ...(await this.chat.requestFor(this.message)), ...ours }, signal)
      : this.api.resume(this.id, this.message.request.eventId, signal));
    this.#isStreaming = true;
    this.isReconnecting = false;
    this.shareConnection();
    this.chat.onProgress();
    return chunks;
  }

  #take({ choices: [choice], timings, prompt_progress: prefill, event_id: eventId, model, model_state: state }) {
    const { message } = this;
    this.#heardAt = performance.now();
    if (state) this.#showWait(model, state);
    else if (isUnderWay(message)) {
      message.request.eventId = eventId;
      if (prefill) this.#showPrefill(prefill);
      if (choice?.origins) this.#add(choice.origins);
      if (choice?.finish_reason) message.finish = choice.finish_reason;
    }
    if (timings && message.content) {
      Object.assign(message.figures, {
        tokensPerSecond: timings.predicted_per_second,
        drafted: timings.draft_n,
        accepted: timings.draft_n_accepted,
      });
    }
    this.chat.onProgress();
  }

  #showWait(model, state) {
    [this.progress, this.prefilled] = [`${MODEL_STATES[state]} ${model}…`, null];
  }

  // Cached tokens count as read, but not towards the speed from which the time left follows.
  #showPrefill({ total, cache, processed, time_ms: elapsedMs }) {
    const seconds = processed > cache ? Math.round(((total - processed) * elapsedMs) / (processed - cache) / 1000) : 0;
    const left = seconds >= 120 ? `${Math.round(seconds / 60)} min` : `${seconds} s`;
    const counts = `${processed.toLocaleString("en")} of ${total.toLocaleString("en")} tokens`;
    this.progress = `Reading the prompt: ${counts}${seconds > 1 ? `, about ${left} left` : ""}`;
    this.prefilled = processed / total;
  }

  #add(tokens) {
    const { message } = this;
    const { figures, origins } = message;
    for (const { origin, text } of tokens) {
      message.content += text;
      origins.push([origin, text.length]);
    }
    figures.tokens = origins.length;
    if (this.#sentAt === null) return;
    const elapsed = performance.now() - this.#sentAt;
    figures.firstTokenMs ??= elapsed;
    const seconds = (elapsed - figures.firstTokenMs) / 1000;
    if (seconds > 0.5) figures.tokensPerSecond = (origins.length - 1) / seconds;
  }

  // Asks for the request's status while no text comes. That gives its place in the queue, and
  // reveals a connection that has died without closing.
  async #watchStatus() {
    for (await pause(STATUS_POLL_MS); isUnderWay(this.message); await pause(STATUS_POLL_MS)) {
      const isQuiet = !this.message.content || performance.now() - this.#heardAt > QUIET_MS;
      if (!isQuiet || !this.isWatched || this.isReconnecting) continue;
      const askedAt = (this.#heardAt = performance.now());
      const status = await this.api.get(`v1/requests/${this.id}`, QUIET_MS).catch((error) => error);
      if (status.status === 0 && this.#isStreaming && this.#heardAt === askedAt) this.#connection.abort();
      // If text or progress came meanwhile, the status is out of date.
      if (this.#heardAt !== askedAt) continue;
      if (MODEL_STATES[status.model_state]) this.#showWait(status.model, status.model_state);
      else if (status.queue_position) [this.progress, this.prefilled] = [`Number ${status.queue_position} in the queue…`, null];
      else if (status.state === "running" && this.prefilled === null) this.progress = "Reading the prompt…";
      this.chat.onProgress();
    }
  }
}
