// Draws a chat's messages.

import { byId, copy, element, patch } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

const ENDINGS = { abort: "Stopped", length: "Cut at the token limit" };
const FOLLOW_WITHIN_PX = 8;

export class Transcript {
  #root = byId("transcript");
  #scroller = byId("scroller");
  #messages = [];
  #drawn = []; // what each article was drawn from
  #isFollowing = true; // until the reader scrolls up, and again once they are back at the end
  #lastTop = 0;

  constructor(onRegenerate) {
    this.#scroller.addEventListener("scroll", () => {
      const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
      const isAtEnd = scrollHeight - scrollTop - clientHeight < FOLLOW_WITHIN_PX;
      this.#isFollowing = isAtEnd || (this.#isFollowing && scrollTop >= this.#lastTop);
      this.#lastTop = scrollTop;
    });
    this.#root.addEventListener("click", ({ target }) => {
      const index = [...this.#root.children].indexOf(target.closest("article"));
      const { action } = target.dataset;
      if (action === "regenerate") onRegenerate();
      if (action === "copy") copy(this.#messages[index].content, target);
      if (action === "copy-code") {
        copy(target.closest(".code").querySelector("code").textContent, target);
      }
    });
  }

  draw({ messages, reply }, showsOrigins) {
    this.#messages = messages;
    this.#drawn = messages.map((message, index) => {
      const progress = message === reply?.message ? reply.progress : null;
      const view = { showsOrigins, progress, isLast: index === messages.length - 1 };
      const { content, figures, finish } = message;
      const source = [message, JSON.stringify([content.length, figures, finish, view])];
      if (!source.every((part, at) => part === this.#drawn[index]?.[at])) {
        const article = this.#root.children[index] ?? this.#root.appendChild(element("article"));
        const isUser = message.role === "user";
        Object.assign(article, { className: message.role, dir: isUser ? "auto" : "ltr" });
        patch(article, isUser ? [new Text(content)] : replyParts(message, view));
      }
      return source;
    });
    for (const extra of [...this.#root.children].slice(messages.length)) extra.remove();
    byId("welcome").hidden = messages.length > 0;
    if (this.#isFollowing) this.scrollToEnd();
  }

  scrollToEnd() {
    this.#isFollowing = true;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }
}

function replyParts(message, { showsOrigins, progress, isLast }) {
  const { content, error } = message;
  if (progress && !content) return [element("p", { class: "progress" }, progress)];
  const body = element("div", { class: "content" });
  for (const node of showsOrigins ? [tokens(message)] : renderMarkdown(content)) body.append(node);
  const footer = element(
    "footer",
    {},
    element("span", { class: "hint figures" }, figuresOf(message, progress).join(" · ")),
    !progress && content && button("copy", "Copy"),
    !progress && isLast && button("regenerate", error && !content ? "Try again" : "Regenerate"),
  );
  return [body, error && element("p", { class: "error" }, error), footer].filter(Boolean);
}

function button(action, label) {
  return element("button", { class: "plain", "data-action": action }, label);
}

// Draws the raw text, coloured by origin: Markdown would hide some tokens and join others.
function tokens({ content, origins }) {
  const box = element("div", { class: "tokens" });
  let start = 0;
  for (const [origin, length] of origins) {
    const attributes = { class: `token ${origin}`, title: origin.replace("_", " ") };
    box.append(element("span", attributes, content.slice(start, (start += length))));
  }
  return box;
}

function figuresOf({ figures, finish }, progress) {
  const { tokens, tokensPerSecond, firstTokenMs, drafted, accepted } = figures;
  return [
    finish || progress ? ENDINGS[finish] : "Unfinished",
    tokens && `${tokens} token${tokens === 1 ? "" : "s"}`,
    tokensPerSecond && `${tokensPerSecond.toFixed(1)} tokens/s`,
    firstTokenMs && `first token in ${(firstTokenMs / 1000).toFixed(2)} s`,
    drafted && `${Math.round((100 * accepted) / drafted)}% of drafts accepted`,
    drafted === 0 && "nothing drafted",
  ].filter(Boolean);
}
