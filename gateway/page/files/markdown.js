// Markdown as DOM nodes. markdown-it parses; its HTML renderer is not used, so no text is ever
// read as HTML.

import { element } from "./dom.js";
import markdownIt from "./vendor/markdown-it.js";

const parser = markdownIt({ html: false, linkify: true });
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);

export function renderMarkdown(text) {
  const root = document.createDocumentFragment();
  build(parser.parse(text, {}), root);
  return [...root.childNodes];
}

function build(tokens, root) {
  const open = [root];
  for (const token of tokens) {
    if (token.hidden) continue;
    if (token.nesting > 0) open.push(open.at(-1).appendChild(container(token)));
    else if (token.nesting < 0) open.pop();
    else if (token.type === "inline") build(token.children, open.at(-1));
    else open.at(-1).append(leaf(token));
  }
}

function container(token) {
  if (token.tag === "a") return link(token.attrGet("href"));
  const node = element(token.tag, token.tag === "p" ? { dir: "auto" } : {});
  const start = token.attrGet("start");
  if (start !== null) node.start = start;
  const alignment = token.attrGet("style")?.split(":")[1];
  if (alignment) node.className = `align-${alignment}`;
  return node;
}

function leaf(token) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return codeBlock(token.content, token.info.trim().split(/\s/)[0]);
    case "code_inline":
      return element("code", {}, token.content);
    case "softbreak":
    case "hardbreak":
    case "hr":
      return element(token.tag);
    case "image": // loading it would tell its host whatever the model put in the URL
      return link(token.attrGet("src"), token.content || token.attrGet("src"));
    default:
      return token.content;
  }
}

function link(href, text) {
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, text);
}

function codeBlock(code, language) {
  const button = element("button", { class: "plain", "data-action": "copy-code" }, "Copy");
  return element(
    "div",
    { class: "code" },
    element("div", {}, element("span", { class: "hint" }, language), button),
    element("pre", { tabindex: 0 }, element("code", {}, code.replace(/\n$/, ""))),
  );
}
