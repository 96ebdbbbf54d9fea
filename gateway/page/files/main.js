// Joins the parts of the page, and turns what the user does into calls on the open chat.

import { Api } from "./api.js";
import { Chat } from "./chat.js";
import { byId, element, patch } from "./dom.js";
import { followFleet } from "./fleet.js";
import { setUpPanels, uncoverChat } from "./panels.js";
import { Settings } from "./settings.js";
import { leaveBookmarks, loadChat, loadChats, onChangeInOtherTab, takeBookmarks } from "./store.js";
import { Transcript } from "./transcript.js";

const NOT_SAVED = "This chat is not being saved: the browser's storage is full or turned off. Deleting old chats may help.";

const input = byId("message");
const isTouch = matchMedia("(pointer: coarse)");
const settings = new Settings(redraw);
const api = new Api(() => settings.get("apiKey"));
const transcript = new Transcript(() => follow(current.regenerate(api, settings)));
const chats = new Map(loadChats().map((record) => [record.id, new Chat(redraw, record)]));
let current;
let notice = "";
let frame = 0;

// However fast tokens come, the page is drawn once a frame.
function redraw() {
  frame ||= requestAnimationFrame(draw);
}

function draw() {
  frame = 0;
  document.documentElement.dataset.theme = settings.get("theme") ?? "";
  const showsOrigins = Boolean(settings.get("showsOrigins"));
  byId("toggle-origins").ariaPressed = String(showsOrigins);
  byId("legend").hidden = !showsOrigins;
  if (!current.reply && document.activeElement === byId("stop")) focusInput();
  byId("send").hidden = Boolean(current.reply);
  byId("stop").hidden = !current.reply;
  const problem = notice || (current.isSaved ? "" : NOT_SAVED);
  patch(byId("notice"), [new Text(problem)]);
  byId("notice").hidden = !problem;
  const listed = [...chats.values()].filter((chat) => chat.messages.length);
  patch(byId("chat-list"), listed.sort((a, b) => b.updated - a.updated).map(chatLine));
  transcript.draw(current, showsOrigins);
}

function chatLine(chat) {
  const title = { class: "plain title", "data-open": chat.id, "aria-current": chat === current, dir: "auto" };
  const remove = { class: "plain", "data-delete": chat.id, "aria-label": `Delete “${chat.title}”` };
  return element("li", {}, element("button", title, chat.title), element("button", remove, "×"));
}

// The address names the open chat, so a reload comes back to it.
function open(id) {
  current = chats.get(id) ?? new Chat(redraw);
  chats.set(current.id, current);
  history.replaceState(null, "", `#${current.id}`);
  notice = "";
  draw();
  transcript.scrollToEnd();
}

// On a phone, the focus would bring up the keyboard over the reply.
function focusInput() {
  if (!isTouch.matches) input.focus();
}

function setInput(text) {
  if (input.value !== text) input.value = text;
  input.style.height = "0";
  input.style.height = `${input.scrollHeight + input.offsetHeight - input.clientHeight}px`;
}

// Shows a turn that has begun. If it is refused, `text` goes back into the input.
async function follow(turn, text) {
  const chat = current;
  notice = byId("announcer").textContent = "";
  draw();
  transcript.scrollToEnd();
  focusInput();
  const error = await turn;
  if (error) {
    open(chat.id);
    notice = error.message;
    setInput([text, input.value].filter(Boolean).join("\n\n"));
    if (error.status === 401) settings.open(api, "apiKey");
  } else if (chat === current && !chat.reply) {
    const last = chat.messages.at(-1);
    byId("announcer").textContent = last?.error ?? last?.content ?? "";
  }
  if (error || !chat.messages.at(-1)?.content) settings.findModels(api);
  redraw();
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = input.value;
  if (current.reply || !text.trim()) return;
  setInput("");
  follow(current.send(text, api, settings), text);
});
input.addEventListener("input", () => setInput(input.value));
input.addEventListener("keydown", (event) => {
  // Safari ends an input method's composition just before the Enter that confirms it.
  const isComposing = event.isComposing || event.keyCode === 229;
  if (event.key !== "Enter" || event.shiftKey || isComposing || isTouch.matches) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});

// Send and Stop take each other's place, so the second half of a double click would undo the first.
for (const button of [byId("send"), byId("stop")]) {
  button.addEventListener("click", (event) => {
    if (event.detail > 1) event.preventDefault();
  });
}
byId("stop").addEventListener("click", (event) => event.defaultPrevented || current.stop());
addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing || byId("settings").open) return;
  if (!uncoverChat()) current.stop();
});

byId("chats").addEventListener("click", ({ target }) => {
  const toDelete = chats.get(target.dataset.delete);
  if (toDelete && confirm(`Delete “${toDelete.title}”?`)) {
    toDelete.delete();
    chats.delete(toDelete.id);
    open(current.id);
    byId("new-chat").focus();
  } else if (target.dataset.open || target.id === "new-chat") {
    open(target.dataset.open);
    uncoverChat();
    focusInput();
  }
});
byId("toggle-origins").addEventListener("click", () => {
  settings.set("showsOrigins", !settings.get("showsOrigins"));
});
byId("open-settings").addEventListener("click", () => settings.open(api));

addEventListener("hashchange", () => open(location.hash.slice(1)));
addEventListener("pagehide", () => {
  const busy = [...chats.values()].filter((chat) => chat.reply);
  for (const chat of busy) chat.save();
  leaveBookmarks(busy.map((chat) => [chat.id, chat.bookmark]));
});
addEventListener("pageshow", ({ persisted }) => persisted && takeBookmarks());
onChangeInOtherTab({
  // The tab that last sent or deleted wins: a reply under way here stops, and its copy is loaded.
  chat(id) {
    chats.get(id)?.retire();
    chats.set(id, new Chat(redraw, loadChat(id) ?? { id }));
    current = chats.get(current.id);
    redraw();
  },
});

setUpPanels();
for (const [id, bookmark] of takeBookmarks()) chats.get(id)?.resume(api, bookmark);
open(location.hash.slice(1));
settings.findModels(api);
followFleet(api);
