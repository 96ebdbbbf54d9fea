// The box in which the next message is typed, with Send and Stop.

import { byId, isTouch, sendsMessage } from "./dom.js";

const input = byId("message");

// On a phone, the focus would bring up the keyboard over the reply.
export function focusInput() {
  if (!isTouch.matches) input.focus();
}

function fitInput() {
  input.style.height = "0";
  input.style.height = `${input.scrollHeight + input.offsetHeight - input.clientHeight}px`;
}

export function drawComposer({ draft, isBusy }) {
  if (input.value !== draft.text) {
    input.value = draft.text;
    fitInput();
  }
  if (!isBusy && document.activeElement === byId("stop")) focusInput();
  byId("send").hidden = isBusy;
  byId("stop").hidden = !isBusy;
}

export function setUpComposer({ type, send, stop }) {
  input.addEventListener("input", () => {
    type(input.value);
    fitInput();
  });
  input.addEventListener("keydown", (event) => sendsMessage(event) && send());
  byId("composer").addEventListener("submit", (event) => event.preventDefault());
  // Send and Stop take each other's place, so the second half of a double click would undo the first.
  byId("send").addEventListener("click", (event) => event.detail > 1 || send());
  byId("stop").addEventListener("click", (event) => event.detail > 1 || stop());
}
