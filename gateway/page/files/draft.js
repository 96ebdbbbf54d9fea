// What has been typed in a chat and not sent: the next message, and edits of earlier ones.
// Each may have images. Every tab shows the same draft.

import { storedDrafts } from "./store.js";

const NEXT = { id: "next" };

export class Draft {
  text = "";
  edits = {}; // by the id of the message
  images = {}; // by the id of the message, or of `NEXT`
  updated = 0;
  whyUnsaved = "";

  constructor(chatId) {
    this.chatId = chatId;
    this.load();
  }

  load() {
    const { text = "", edits = {}, images = {}, updated = 0 } = storedDrafts.read(this.chatId) ?? {};
    Object.assign(this, { text, edits, images, updated });
  }

  setText(text) {
    this.text = text;
    this.save();
  }

  // A text of null ends the edit.
  setEdit({ id }, text) {
    if (text === null) for (const each of [this.edits, this.images]) delete each[id];
    else this.edits[id] = text;
    this.save();
  }

  // Returns the images of a message's edit, or else of the next message.
  imagesOf({ id } = NEXT) {
    return this.images[id] ?? [];
  }

  setImages(images = [], { id } = NEXT) {
    if (images.length) this.images[id] = images;
    else delete this.images[id];
    this.save();
  }

  removeImage(imageId, message) {
    this.setImages(this.imagesOf(message).filter(({ id }) => id !== imageId), message);
  }

  // Whether there is something to send: in a message's edit, or else as the next message.
  hasContent(message) {
    return Boolean((message ? this.edits[message.id] : this.text).trim() || this.imagesOf(message).length);
  }

  clear() {
    this.edits = {};
    this.images = {};
    this.setText("");
  }

  save() {
    const { text, edits } = this;
    this.updated = Date.now();
    const images = Object.keys(this.images).length ? this.images : undefined;
    const isEmpty = !text && !images && !Object.keys(edits).length;
    this.whyUnsaved = storedDrafts.write(isEmpty ? null : { text, edits, images, updated: this.updated }, this.chatId);
  }
}
