// A conversation: what can be done to it, the replies under way in it, and its saving.

import { Draft } from "./draft.js";
import { messagesOf } from "./migrate.js";
import { newReply, Reply } from "./reply.js";
import { storedChats } from "./store.js";
import { isUnderWay, Tree } from "./tree.js";

const SAVE_EVERY_MS = 1000;
export const NO_TEXT = "The model ended its reply without writing anything.";

export class Chat {
  tree = new Tree();
  replies = new Map(); // by message, those that this tab is reading
  failure = null; // an error that left no message behind to show it
  isOpen = false;
  updated = 0;
  whyUnsaved = "";
  #storedIds = new Set();
  #savedAt = 0;

  // `onEnd` is called with the chat and any error, when a reply that this tab was reading has ended.
  constructor(id, { api, settings, images, onChange, onEnd }) {
    Object.assign(this, { id, api, settings, images, onChange, onEnd, draft: new Draft(id) });
    this.#mergeStored();
  }

  get title() {
    const { content, images } = this.tree.shown[0] ?? { content: this.draft.text, images: this.draft.imagesOf() };
    return (content.trim() || (images?.[0]?.name ?? "")).slice(0, 80);
  }

  // Those of all versions of all messages, and of the draft.
  get allImages() {
    return [...this.tree.all.map(({ images = [] }) => images), ...Object.values(this.draft.images)].flat();
  }

  get isBusy() {
    return this.tree.all.some(isUnderWay);
  }

  send() {
    const question = newQuestion(this.draft.text, this.draft.imagesOf());
    this.draft.setText("");
    this.draft.setImages([]);
    this.#ask(this.tree.add(this.tree.shown.at(-1), question));
  }

  // Sends the edit of a message as a new version of it.
  sendEdit(message) {
    const question = newQuestion(this.draft.edits[message.id], this.draft.imagesOf(message));
    this.draft.setEdit(message, null);
    this.#ask(this.tree.add(this.tree.parentOf(message), question));
  }

  regenerate(message) {
    const question = this.tree.parentOf(message);
    if (!message.content && !this.tree.childrenOf(message).length) this.tree.delete([message]);
    this.#ask(question);
  }

  choose(message) {
    this.tree.choose(message);
    this.save();
  }

  // Deletes a user's message and the replies to it. Later turns and its other versions stay.
  deleteTurn(message) {
    const { tree } = this;
    const turn = [message, ...tree.childrenOf(message).filter(({ role }) => role === "assistant")];
    const next = tree.shown.slice(tree.shown.indexOf(message)).find((each) => !turn.includes(each));
    tree.delete(turn);
    if (next) tree.choose(next);
    this.draft.setEdit(message, null);
    this.failure = null;
    this.save();
  }

  delete() {
    this.#mergeStored();
    this.stop();
    this.tree.delete(this.tree.all);
    this.draft.clear();
    this.failure = null;
    this.save();
  }

  stop() {
    this.follow();
    for (const [message, reply] of this.replies) {
      if (!isUnderWay(message)) continue;
      reply.stop();
      this.#mergeStored(); // another tab may have had more of the text
      this.#dropIfEmptyVersion(message);
    }
    this.save();
  }

  // Starts to read the replies that another tab, or an earlier load of the page, has begun.
  follow(isWanted = () => true) {
    for (const message of this.tree.all) {
      if (isUnderWay(message) && !this.replies.has(message) && isWanted(message.request.id)) this.#read(message, false);
    }
  }

  async requestFor(message) {
    const messages = [];
    for (const { role, content, images } of promptOf(this.tree.before(message), this.settings.get("system"))) {
      const parts = images && (await Promise.all(images.map((image) => this.images.partOf(image))));
      if (parts && content) parts.push({ type: "text", text: content });
      messages.push({ role, content: parts ?? content });
    }
    return { ...this.settings.requestFields, messages };
  }

  onProgress() {
    if (Date.now() - this.#savedAt > SAVE_EVERY_MS) this.save();
    this.onChange();
  }

  // Takes in another tab's change, and writes back whatever of this tab's it has overwritten.
  load() {
    // The page of version 1 changes messages in place, which cannot be merged.
    if (storedChats.read(this.id)?.version === 1 && !this.whyUnsaved) this.tree = new Tree();
    if (this.tree.isAheadOf(this.#mergeStored())) this.save();
    if (this.isOpen) this.follow();
    this.onChange();
  }

  save() {
    const messages = this.tree.withLongerReplies(this.#mergeStored());
    this.#savedAt = Date.now();
    const record = this.tree.shown.length ? { id: this.id, updated: this.updated, messages } : null;
    this.whyUnsaved = storedChats.write(record, this.id);
    if (!this.whyUnsaved) this.#storedIds = new Set(record?.messages.map(({ id }) => id));
    this.onChange();
  }

  #mergeStored() {
    if (storedChats.isNewer(this.id)) return this.tree.all;
    const record = storedChats.read(this.id);
    const messages = messagesOf(record);
    // A record that has gone was deleted in another tab.
    if (!record) this.tree.delete(this.tree.all.filter(({ id }) => this.#storedIds.has(id)));
    this.tree.merge(messages, (message) => this.replies.has(message) && isUnderWay(message));
    this.#storedIds = new Set(messages.map(({ id }) => id));
    this.updated = Math.max(this.updated, record?.updated ?? 0);
    for (const [message, reply] of this.replies) if (message.isDeleted || message.finish === "abort") reply.stop();
    return messages;
  }

  #ask(question) {
    this.failure = null;
    this.updated = Date.now();
    this.#read(this.tree.add(question, newReply()), true);
    this.save();
  }

  async #read(message, isNew) {
    const reply = new Reply(message, this);
    this.replies.set(message, reply);
    const error = await reply.read(isNew);
    this.replies.delete(message);
    const wasStopped = message.finish === "abort";
    if (this.#dropIfEmptyVersion(message)) this.failure = wasStopped ? null : (error ?? new Error(NO_TEXT));
    else if (error?.isRefusal && this.tree.parentOf(message)?.role === "user") this.#takeBack(message, error);
    this.save();
    this.onEnd(this, error);
  }

  // A regenerated reply that ends with no text gives way to the earlier one. Returns whether it did.
  #dropIfEmptyVersion(message) {
    const isDropped = message.content === "" && this.tree.versionsOf(message).length > 1 && !this.tree.childrenOf(message).length;
    if (isDropped) this.tree.delete([message]);
    return isDropped;
  }

  // Moves a refused message back to where it was typed, since every later turn would be refused too.
  #takeBack(reply, error) {
    const { tree, draft } = this;
    const question = tree.parentOf(reply);
    const { content, images = [] } = question;
    const versions = tree.versionsOf(question);
    tree.delete([question, reply]);
    const edited = tree.shown.find((message) => versions.includes(message));
    if (edited) draft.setEdit(edited, content);
    else draft.setText([content, draft.text].filter(Boolean).join("\n\n"));
    draft.setImages([...images, ...(edited ? [] : draft.imagesOf())], edited);
    this.failure = error;
  }
}

const newQuestion = (content, images) => ({ role: "user", content, ...(images.length && { images }) });

// Replies with no text are left out. Many templates require alternating roles, so the user's
// messages around such a reply become one. One with images stays apart: the server refuses an image
// that it cannot use only in the newest message.
function promptOf(messages, system) {
  const prompt = system ? [{ role: "system", content: system }] : [];
  for (const { role, content, images } of messages.filter((message) => message.content || message.images)) {
    const last = prompt.at(-1);
    if (last?.role === role && !last.images && !images) last.content += `\n\n${content}`;
    else prompt.push({ role, content, images });
  }
  return prompt;
}
