// What the browser keeps: a record for the settings, and one for each chat, so that tabs do not
// overwrite each other's. A record of another version is neither read nor replaced.

const VERSION = 1;
const SETTINGS = "paceline.settings";
const CHAT = "paceline.chat.";
const BOOKMARKS = "paceline.bookmarks";

// Any use of the storage can throw: it may be full or turned off, or hold a damaged record.
function attempt(action, fallback) {
  try {
    return action();
  } catch {
    return fallback;
  }
}

const parse = (key) => attempt(() => JSON.parse(localStorage.getItem(key)), null);

function read(key) {
  const record = parse(key);
  return record?.version === VERSION ? record : null;
}

// Returns false if the storage is full or turned off.
function write(key, record) {
  if (parse(key)?.version > VERSION) return false;
  return attempt(() => {
    localStorage.setItem(key, JSON.stringify({ ...record, version: VERSION }));
    return true;
  }, false);
}

export const loadSettings = () => read(SETTINGS) ?? {};
export const saveSettings = (settings) => write(SETTINGS, settings);
export const saveChat = (chat) => write(CHAT + chat.id, chat);

export function loadChat(id) {
  const chat = read(CHAT + id);
  return Array.isArray(chat?.messages) && chat.messages.length ? chat : null;
}

export function loadChats() {
  const keys = attempt(() => Object.keys(localStorage), []);
  return keys.map(chatIdOf).filter(Boolean).map(loadChat).filter(Boolean);
}

export function deleteChat(id) {
  if (read(CHAT + id)) localStorage.removeItem(CHAT + id);
}

// Saves which replies this tab was reading as the page unloaded. Loading it again removes them,
// so that no other tab, and no duplicate of this one, resumes them. Without storage they stay unfinished.
export function leaveBookmarks(bookmarks) {
  attempt(() => sessionStorage.setItem(BOOKMARKS, JSON.stringify({ version: VERSION, bookmarks })));
}

export function takeBookmarks() {
  const record = attempt(() => JSON.parse(sessionStorage.getItem(BOOKMARKS)), null);
  if (record) sessionStorage.removeItem(BOOKMARKS);
  return record?.version === VERSION ? record.bookmarks : [];
}

const chatIdOf = (key) => (key?.startsWith(CHAT) ? key.slice(CHAT.length) : null);

export function onChangeInOtherTab({ chat, settings }) {
  addEventListener("storage", ({ key }) => {
    if (key === SETTINGS) settings?.();
    else if (chatIdOf(key)) chat?.(chatIdOf(key));
  });
}
