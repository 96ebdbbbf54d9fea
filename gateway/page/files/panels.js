// The two side panels: beside the chat on a wide screen, and one at a time over it on a narrow one.

import { byId } from "./dom.js";

const PANELS = ["chats", "fleet"];
const narrow = matchMedia("(width < 64rem)");

function show(name, isShown) {
  byId(name).hidden = !isShown;
  byId(`toggle-${name}`).ariaExpanded = String(isShown);
}

// Returns whether a panel was covering the chat.
export function uncoverChat() {
  const covering = PANELS.filter((name) => narrow.matches && !byId(name).hidden);
  for (const name of covering) {
    if (byId(name).contains(document.activeElement)) byId(`toggle-${name}`).focus();
    show(name, false);
  }
  return covering.length > 0;
}

export function setUpPanels() {
  const fit = () => PANELS.forEach((name) => show(name, !narrow.matches));
  fit();
  narrow.addEventListener("change", fit);
  document.querySelector("main").addEventListener("pointerdown", uncoverChat);
  for (const name of PANELS) {
    byId(`toggle-${name}`).addEventListener("click", () => {
      const opens = byId(name).hidden;
      uncoverChat();
      show(name, opens);
    });
  }
}
