// Joins the parts of the page, and turns what the user does into calls on the open chat.

import { Api, pause, randomId } from "./api.js";
import { drawAttachments, setUpAttaching } from "./attach.js";
import { Chat, NO_TEXT } from "./chat.js";
import { drawComposer, focusInput, setUpComposer } from "./composer.js";
import { byId, element, patch, say, showText } from "./dom.js";
import { followFleet } from "./fleet.js";
import { Images } from "./images.js";
import { KeyPrompt } from "./key.js";
import { setUpPanels, uncoverChat } from "./panels.js";
import { Settings } from "./settings.js";
import { attempt, storedChats, storedDrafts } from "./store.js";
import { announce, hasReader, joinTabs } from "./tabs.js";
import { Transcript } from "./transcript.js";

const HEALTH_POLL_MS = 1000;

const settings = new Settings({ onChange: redraw, onKeyChange: () => keyPrompt.check() });
const api = new Api(() => settings.get("apiKey"));
const keyPrompt = new KeyPrompt(api, settings, focusInput);
const transcript = new Transcript({ draw, beginTurn, forgetImages });
const images = new Images(redraw);
const chats = new Map();
let current;
let isServerBack = false; // since the outage that the open chat shows
let frame = 0;
let attaching = null; // a promise, while files are being read

function chatWith(id) {
  if (!chats.has(id)) chats.set(id, new Chat(id, { api, settings, images, onChange: redraw, onEnd }));
  return chats.get(id);
}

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
  drawComposer(current);
  drawAttachments(current, settings.blindModel);
  showText(byId("notice"), problems().filter(Boolean).join("\n"));
  const timeOf = (chat) => chat.updated || chat.draft.updated;
  const listed = [...chats.values()].filter((chat) => chat.title).sort((a, b) => timeOf(b) - timeOf(a));
  patch(byId("chat-list"), listed.map(chatLine));
  transcript.draw(current, { showsOrigins, isServerBack });
}

const whyUnsaved = (chat) => chat.whyUnsaved || chat.draft.whyUnsaved || images.whyUnsaved(chat.allImages);

function problems() {
  const unsaved = [current, ...chats.values()].find(whyUnsaved);
  const name = unsaved === current ? "This chat" : `“${unsaved?.title}”`;
  return [current.failure?.message, unsaved && `${name} is not being saved: ${whyUnsaved(unsaved)}`, ...settings.problems];
}

function chatLine(chat) {
  const title = { class: "plain title", "data-open": chat.id, "aria-current": chat === current, dir: "auto" };
  const remove = { class: "plain", "data-delete": chat.id, "aria-label": `Delete “${chat.title}”` };
  const state = chat.isBusy ? "Writing" : chat.draft.hasContent() && "Draft";
  const hint = element("span", { class: "hint" }, state);
  return element("li", {}, element("button", title, chat.title), hint, element("button", remove, "×"));
}

// The address names the open chat, so a reload comes back to it.
function open(id) {
  if (current) current.isOpen = false;
  current = chats.get(id) ?? chatWith(randomId());
  current.isOpen = true;
  current.follow();
  announce();
  history.replaceState(null, "", `#${current.id}`);
  isServerBack = false;
  draw();
  transcript.scrollToEnd();
}

function beginTurn() {
  settings.dismissProblem();
  say("");
  draw();
  transcript.scrollToEnd();
  focusInput();
}

function onEnd(chat, error) {
  const last = chat.tree.shown.at(-1);
  if (error) isServerBack = false;
  if (error?.status === 401) {
    chat.failure = null;
    keyPrompt.open("The server needs a valid API key.");
  } else if (error || !last?.content || !settings.isModelLoaded) settings.findModels(api);
  if (chat !== current || chat.failure || chat.isBusy || !last) return;
  say(last.error ?? (last.content || (last.finish === "abort" ? "Stopped" : NO_TEXT)));
}

// An error that says that the server is unavailable is shown only until it is back.
async function clearOutages() {
  for (; ; await pause(HEALTH_POLL_MS)) {
    const chat = current;
    const showsOutage = chat.failure?.isOutage || (chat.tree.shown.at(-1)?.isOutage && !isServerBack);
    if (!showsOutage || document.hidden || !(await api.isHealthy())) continue;
    if (chat.failure?.isOutage) chat.failure = null;
    isServerBack = true;
    say("The server is back.");
    settings.findModels(api);
    redraw();
  }
}

function deleteChat(chat) {
  chat.delete();
  // That may have made room for what could not be saved.
  for (const each of chats.values()) {
    if (each.whyUnsaved) each.save();
    if (each.draft.whyUnsaved) each.draft.save();
  }
  settings.saveAgain();
  forgetImages();
  open(chat === current ? null : current.id);
  byId("new-chat").focus();
}

// The stored records count too: another tab, or a newer page, may have written them.
function forgetImages() {
  images.forgetUnused(() => JSON.stringify([Object.values(localStorage), [...chats.values()].map((chat) => chat.allImages)]));
}

async function attach(files, chat) {
  if (settings.blindModel) await settings.findModels(api); // its worker may have been replaced
  const problems = settings.blindModel ? [`${settings.blindModel} reads only text. Choose a model that sees images in Settings.`] : [];
  for (const file of problems.length ? [] : files) {
    try {
      const image = await images.add(file);
      chat.draft.setImages([...chat.draft.imagesOf(), image]);
      say(`Attached ${image.name}`);
      redraw();
    } catch (error) {
      problems.push(error.message);
    }
  }
  chat.failure = problems.length ? new Error(problems.join("\n")) : null;
  redraw();
}

setUpAttaching({
  attach(files) {
    const chat = current;
    const done = Promise.resolve(attaching).then(() => attach(files, chat));
    attaching = done;
    done.then(() => attaching === done && (attaching = null));
    focusInput();
  },
  remove(imageId) {
    current.draft.removeImage(imageId);
    current.failure = null;
    say("The image was removed.");
    forgetImages();
    draw();
    focusInput();
  },
});
setUpComposer({
  type(text) {
    current.draft.setText(text);
    redraw();
  },
  async send() {
    const chat = current;
    if (attaching) {
      await attaching;
      if (chat.failure) return; // the message would lack an image
    }
    if (chat.isBusy || !chat.draft.hasContent()) return;
    chat.send();
    beginTurn();
  },
  stop: () => current.stop(),
});
addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing || event.defaultPrevented || byId("settings").open) return;
  if (!uncoverChat() && current.isBusy) current.stop();
});
byId("chats").addEventListener("click", ({ target }) => {
  const toDelete = chats.get(target.dataset.delete);
  if (toDelete && confirm(`Delete “${toDelete.title}”?`)) deleteChat(toDelete);
  else if (target.dataset.open || target.id === "new-chat") {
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
addEventListener("beforeunload", (event) => {
  if ([...chats.values()].some(whyUnsaved)) event.preventDefault();
});
addEventListener("pagehide", () => chats.forEach((chat) => chat.replies.size && chat.save()));
// A page that Back restores from memory has missed what other tabs did meanwhile.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
storedChats.onChangeInOtherTab((id) => chatWith(id).load());
storedDrafts.onChangeInOtherTab((id) => {
  chatWith(id).draft.load();
  redraw();
});

// A damaged record must not keep the other chats from opening.
for (const id of [...storedChats.ids(), ...storedDrafts.ids()]) attempt(() => storedChats.isNewer(id) || chatWith(id));
byId("newer-chats").hidden = !storedChats.ids().some((id) => storedChats.isNewer(id));
setUpPanels();
joinTabs(() => chats.forEach((chat) => chat.follow((id) => !hasReader(id))));
const typedEarly = byId("message").value; // the box takes typing before the scripts have loaded
open(location.hash.slice(1));
if (typedEarly && typedEarly !== current.draft.text) current.draft.setText(current.draft.text + typedEarly);
draw();
keyPrompt.check();
followFleet(api);
clearOutages();
forgetImages();
