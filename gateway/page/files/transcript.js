// Draws the open chat's messages, and acts on their buttons.

import { byId, copy, element, patch, say, sendsMessage } from "./dom.js";
import { replyParts, userParts } from "./message.js";
import { isUnderWay } from "./tree.js";

const FOLLOW_WITHIN_PX = 8;

export class Transcript {
  #root = byId("transcript");
  #scroller = byId("scroller");
  #page;
  #chat;
  #drawn = []; // for each row, its message and what else it was drawn from
  #wasReconnecting = false;
  #isFollowing = true; // until the reader scrolls up, and again once they are back at the end
  #lastTop = 0;

  // `page` has `draw`, which draws everything at once, `beginTurn` and `forgetImages`.
  constructor(page) {
    this.#page = page;
    this.#scroller.addEventListener("scroll", () => {
      const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
      const isAtEnd = scrollHeight - scrollTop - clientHeight < FOLLOW_WITHIN_PX;
      this.#isFollowing = isAtEnd || (this.#isFollowing && scrollTop >= this.#lastTop);
      this.#lastTop = scrollTop;
    });
    this.#root.addEventListener("click", ({ target }) => {
      if (target.dataset.action && target.ariaDisabled !== "true") this.#act(target.dataset.action, target);
    });
    this.#root.addEventListener("input", ({ target }) => this.#act("type", target));
    this.#root.addEventListener("keydown", (event) => {
      if (!event.target.matches("textarea")) return;
      if (sendsMessage(event)) this.#act("send-edit", event.target);
      else if (event.key === "Escape" && !event.isComposing && !this.#chat.isBusy) {
        event.preventDefault();
        this.#act("cancel-edit", event.target);
      }
    });
  }

  draw(chat, options) {
    this.#chat = chat;
    const { tree, draft, isBusy } = chat;
    this.#drawn = tree.shown.map((message, index) => {
      const row = this.#root.children[index] ?? this.#root.appendChild(element("div", { class: "row" }));
      const view = { ...options, ...viewOf(message, chat), isBusy };
      const { content, figures, finish, role } = message;
      const source = JSON.stringify([content.length, figures, finish, view, view.urls.map(String)]);
      if (this.#drawn[index]?.message !== message || this.#drawn[index].source !== source) {
        patch(row, (role === "user" ? userParts : replyParts)(message, view));
      }
      const editor = view.isEditing && row.querySelector("textarea");
      if (editor && editor.value !== draft.edits[message.id]) editor.value = draft.edits[message.id];
      return { message, source };
    });
    for (const extra of [...this.#root.children].slice(tree.shown.length)) extra.remove();
    byId("welcome").hidden = tree.shown.length > 0;
    const isReconnecting = Boolean(this.#root.querySelector(".waiting"));
    if (isReconnecting && !this.#wasReconnecting) say("Reconnecting");
    this.#wasReconnecting = isReconnecting;
    if (this.#isFollowing) this.scrollToEnd();
  }

  scrollToEnd() {
    this.#isFollowing = true;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  #act(action, target) {
    const chat = this.#chat;
    const row = target.closest(".row");
    const { message } = this.#drawn[[...this.#root.children].indexOf(row)];
    if (message.isDeleted) return; // by another tab, since the last frame
    switch (action) {
      case "copy":
        return copy(message.content, target);
      case "copy-code":
        return copy(target.closest(".code").querySelector("code").textContent, target);
      case "regenerate":
        chat.regenerate(message);
        return this.#page.beginTurn();
      case "previous":
      case "next":
        return this.#switchVersion(message, row, action);
      case "edit":
        chat.draft.setEdit(message, message.content);
        chat.draft.setImages(message.images, message);
        return this.#drawAndFocus(row, "textarea");
      case "remove-image":
        chat.draft.removeImage(target.dataset.image, message);
        return this.#drawAndFocus(row, "textarea");
      case "type":
        chat.draft.setEdit(message, target.value);
        return chat.onChange();
      case "cancel-edit":
        if (chat.draft.edits[message.id] !== message.content && !confirm("Discard your changes to this message?")) return;
        chat.draft.setEdit(message, null);
        chat.failure = null;
        return this.#drawAndFocus(row, "[data-action=edit]");
      case "send-edit":
        if (chat.isBusy || !chat.draft.hasContent(message)) return;
        chat.sendEdit(message);
        return this.#page.beginTurn();
      case "delete":
        return this.#deleteTurn(message, row);
    }
  }

  #switchVersion(message, row, action) {
    const versions = this.#chat.tree.versionsOf(message);
    const index = versions.indexOf(message) + (action === "next" ? 1 : -1);
    this.#chat.choose(versions[index]);
    this.#drawAndFocus(row, `[data-action=${action}]`);
    say(`${index + 1} of ${versions.length}: ${versions[index].content}`);
  }

  #deleteTurn(message, row) {
    const count = this.#chat.tree.childrenOf(message).length;
    if (!confirm(`Delete this message and ${count > 1 ? `all ${count} replies to it` : "its reply"}? The rest of the chat stays.`)) return;
    this.#chat.deleteTurn(message);
    this.#page.forgetImages();
    this.#drawAndFocus(row, "[data-action=edit]");
    say("The turn was deleted.");
  }

  // Keeps the focus, and with it the view, at the row that the user is working on.
  #drawAndFocus(row, selector) {
    this.#isFollowing = false;
    this.#page.draw();
    ((row.isConnected && row.querySelector(selector)) || this.#scroller).focus();
    if (selector === "textarea") row.scrollIntoView({ block: "nearest" });
  }
}

function viewOf(message, { tree, draft, replies, images }) {
  const isEditing = message.id in draft.edits;
  const shown = isEditing ? draft.imagesOf(message) : (message.images ?? []);
  const versions = tree.versionsOf(message);
  const reply = isUnderWay(message) ? (replies.get(message) ?? { progress: "Connecting…" }) : {};
  return {
    number: versions.indexOf(message) + 1,
    count: versions.length,
    isLast: message === tree.shown.at(-1),
    isEditing,
    images: shown,
    urls: shown.map((image) => images.urlOf(image)),
    progress: reply.progress,
    prefilled: reply.prefilled,
    isReconnecting: reply.isReconnecting,
  };
}
