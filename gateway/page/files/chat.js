// A conversation: its messages, and the reply under way if there is one.

import { randomId } from "./api.js";
import { Reply } from "./reply.js";
import { deleteChat, saveChat } from "./store.js";

const SAVE_EVERY_MS = 1000;

export class Chat {
  reply = null;
  isSaved = true;
  #replaced = null; // while regenerating, the earlier reply
  #isRetired = false;
  #savedAt = 0;

  constructor(onChange, { id = randomId(), updated = 0, messages = [] } = {}) {
    Object.assign(this, { onChange, id, updated, messages });
  }

  get title() {
    return this.messages[0]?.content.trim().slice(0, 80) ?? "";
  }

  // Sends a message, and resolves to the server's refusal or null. A refused message is removed
  // from the chat, since every later turn would be refused too.
  async send(text, api, settings) {
    const message = { role: "user", content: text };
    this.messages.push(message);
    const error = await this.#requestReply(api, settings);
    if (!(error?.status >= 400 && error.status < 500)) return null;
    this.messages.splice(this.messages.indexOf(message));
    this.save();
    return error;
  }

  // Replaces the last reply. If the new one has no text, keeps the old and resolves to the error.
  async regenerate(api, settings) {
    const earlier = this.messages.pop();
    this.#replaced = earlier.content ? earlier : null;
    const error = await this.#requestReply(api, settings);
    return this.messages.includes(earlier) ? error : null;
  }

  // What this tab needs, beside the saved chat, to resume the reply after a reload.
  get bookmark() {
    const { id, eventId, message } = this.reply;
    const isSaved = this.#messagesToKeep().includes(message);
    return { id, eventId, count: this.messages.length, length: message.content.length, isSaved };
  }

  async resume(api, bookmark) {
    const last = this.messages.at(-1);
    const isAsLeft = !bookmark.isSaved || (!last.finish && last.content.length === bookmark.length);
    if (this.messages.length !== bookmark.count || !isAsLeft) return;
    this.messages.pop();
    this.#replaced = bookmark.isSaved ? null : last;
    await this.#receive(api, (reply) => reply.resume(bookmark, bookmark.isSaved ? last : undefined));
  }

  stop() {
    this.reply?.stop();
    this.#endReply();
  }

  // Stops this tab's copy of the chat, and keeps it from writing to storage again.
  retire() {
    this.#isRetired = true;
    this.stop();
  }

  delete() {
    this.retire();
    deleteChat(this.id);
  }

  save() {
    if (this.#isRetired) return;
    this.#savedAt = Date.now();
    const { id, updated } = this;
    const messages = this.#messagesToKeep();
    if (messages.length) this.isSaved = saveChat({ id, updated, messages });
    else deleteChat(id);
    this.onChange();
  }

  #requestReply(api, settings) {
    const messages = promptOf(this.messages, settings.get("system"));
    this.updated = Date.now();
    return this.#receive(api, (reply) => reply.run({ ...settings.requestFields, messages }));
  }

  async #receive(api, start) {
    const reply = new Reply(api, () => {
      if (Date.now() - this.#savedAt > SAVE_EVERY_MS) this.save();
      this.onChange();
    });
    const ending = start(reply);
    this.reply = reply;
    this.messages.push(reply.message);
    this.save();
    const error = await ending;
    if (this.reply === reply) this.#endReply();
    else this.save(); // it was stopped, and its timings have come since
    return error;
  }

  #messagesToKeep() {
    const keepsEarlier = this.#replaced && !this.reply.message.content;
    return keepsEarlier ? [...this.messages.slice(0, -1), this.#replaced] : this.messages;
  }

  #endReply() {
    if (!this.reply) return;
    this.messages = this.#messagesToKeep();
    this.reply = this.#replaced = null;
    this.save();
  }
}

// Replies with no text are left out. Many templates require alternating roles, so the user's
// messages around such a reply become one.
function promptOf(messages, system) {
  const prompt = system ? [{ role: "system", content: system }] : [];
  for (const { role, content } of messages.filter((message) => message.content)) {
    if (prompt.at(-1)?.role === role) prompt.at(-1).content += `\n\n${content}`;
    else prompt.push({ role, content });
  }
  return prompt;
}
