// What has been typed in a chat and not sent: the next message, and edits of earlier ones.
// Every tab shows the same draft.

import { storedDrafts } from "./store.js";

export class Draft {
  text = "";
  edits = {}; // by the id of the message
  updated = 0;
  whyUnsaved = "";

  constructor(chatId) {
    this.chatId = chatId;
    this.load();
  }

  load() {
    const { text = "", edits = {}, updated = 0 } = storedDrafts.read(this.chatId) ?? {};
    Object.assign(this, { text, edits, updated });
  }

  setText(text) {
    this.text = text;
    this.save();
  }

  // A text of null ends the edit.
  setEdit({ id }, text) {
    if (text === null) delete this.edits[id];
    else this.edits[id] = text;
    this.save();
  }

  clear() {
    this.edits = {};
    this.setText("");
  }

  save() {
    const { text, edits } = this;
    this.updated = Date.now();
    const isEmpty = !text && !Object.keys(edits).length;
    this.whyUnsaved = storedDrafts.write(isEmpty ? null : { text, edits, updated: this.updated }, this.chatId);
  }
}
