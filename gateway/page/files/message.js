// Builds the elements of one message, with its figures and buttons.

import { thumbnails } from "./attach.js";
import { NO_TEXT } from "./chat.js";
import { element } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

const ENDINGS = { abort: "Stopped", length: "Cut at the token limit", error: "Interrupted" };
const HEADS = { mtp: "MTP", gemma4: "MTP", eagle3: "EAGLE-3", dflash: "DFlash", dflash2: "DFlash2", dspark: "DSpark", lilicorr: "LiLiCorr" };
const ORIGINS = {
  target: "main model",
  draft_model: "draft model",
  remote_drafter: "remote draft",
  lookup: "repeated text",
  recall: "repeated from an earlier reply",
};

export function userParts({ content }, view) {
  if (view.isEditing) return [editor(view)];
  const tools = view.isBusy ? [] : [switcher(view, "version"), button("edit", "Edit"), button("delete", "Delete")];
  return [
    element("article", { class: "user", dir: "auto", "aria-label": "You" }, imageList(view), content),
    element("div", { class: "tools" }, ...tools),
  ];
}

function imageList({ images, urls, isEditing }) {
  return images.length > 0 && element("ul", { class: "images" }, ...thumbnails(images, urls, { isRemovable: isEditing }));
}

function editor(view) {
  return element(
    "div",
    { class: "editor" },
    element("textarea", { rows: 3, dir: "auto", "aria-label": "Edited text" }),
    imageList(view),
    element("span", { class: "hint" }, "The earlier version is kept, with all that followed it."),
    element("button", { "data-action": "cancel-edit" }, "Cancel"),
    element("button", { class: "primary", "data-action": "send-edit", "aria-disabled": view.isBusy }, "Send again"),
  );
}

export function replyParts(message, view) {
  const { content, error } = message;
  const { showsOrigins, progress, prefilled, isReconnecting, isBusy, isLast } = view;
  const article = (...parts) => [element("article", { class: "assistant", "aria-label": "Reply" }, ...parts)];
  const status = isReconnecting && element("p", { class: "progress waiting" }, "The server cannot be reached. Reconnecting…");
  if (progress && !content) {
    const bar = Number.isFinite(prefilled) && element("progress", { value: String(prefilled), "aria-label": "Prompt read" });
    return status ? article(status) : article(element("p", { class: "progress" }, progress), bar);
  }
  const body = element("div", { class: "content" });
  for (const node of showsOrigins ? [tokens(message)] : renderMarkdown(content)) body.append(node);
  const actions = element(
    "span",
    { class: "actions" },
    !isBusy && switcher(view, "reply"),
    !progress && content && button("copy", "Copy"),
    !isBusy && isLast && button("regenerate", error && !content ? "Try again" : "Regenerate"),
  );
  const footer = element("footer", {}, element("span", { class: "hint figures" }, figuresOf(message, view).join(" · ")), actions);
  return article(body, status || (!progress && ending(message, view)), footer);
}

function ending({ content, error, finish, isOutage }, { isLast, isServerBack }) {
  const note = (text) => element("p", { class: "progress" }, text);
  if (isOutage && !isLast) return note("The server was unavailable.");
  if (isOutage && isServerBack) return note("The server was unavailable, and is back now.");
  if (error) return element("p", { class: "error" }, error);
  return !content.trim() && finish && finish !== "abort" && note(NO_TEXT);
}

function button(action, label, attributes = {}) {
  return element("button", { class: "plain", "data-action": action, ...attributes }, label);
}

// The arrows stay focusable at either end, so that a keyboard does not lose its place.
function switcher({ number, count }, noun) {
  if (count < 2) return null;
  return element(
    "span",
    { class: "versions hint", role: "group", "aria-label": `Showing ${noun} ${number} of ${count}` },
    button("previous", "‹", { "aria-label": `Previous ${noun}`, "aria-disabled": number === 1 }),
    `${number} / ${count}`,
    button("next", "›", { "aria-label": `Next ${noun}`, "aria-disabled": number === count }),
  );
}

// Draws the raw text, coloured by origin: Markdown would hide some tokens and join others.
function tokens({ content, origins }) {
  const box = element("div", { class: "tokens" });
  let start = 0;
  for (const [origin, length] of origins) {
    const attributes = Object.hasOwn(HEADS, origin)
      ? { class: "token head", title: `trained head (${HEADS[origin]})` }
      : { class: `token ${origin}`, title: ORIGINS[origin] ?? origin };
    box.append(element("span", attributes, content.slice(start, (start += length))));
  }
  return box;
}

function figuresOf({ content, figures, finish }, { progress, isReconnecting }) {
  const { tokens, tokensPerSecond, firstTokenMs, drafted, accepted } = figures;
  if (finish === "error" && !content) return [];
  return [
    finish || progress ? ENDINGS[finish] : "Unfinished",
    tokens && `${tokens} token${tokens === 1 ? "" : "s"}`,
    tokensPerSecond && !isReconnecting && `${tokensPerSecond.toFixed(1)} tokens/s`,
    firstTokenMs && `first token in ${(firstTokenMs / 1000).toFixed(2)} s`,
    drafted && `${Math.round((100 * accepted) / drafted)}% of drafts accepted`,
    drafted === 0 && "nothing drafted",
  ].filter(Boolean);
}
