// What the browser keeps: a record for the settings, and one for each chat, so that tabs do not
// overwrite each other's. A record of another version is neither read nor replaced.

const VERSION = 1;
const SETTINGS = "paceline.settings";
const CHAT = "paceline.chat.";
const BOOKMARKS = "paceline.bookmarks";

function parse(key) {
  try {
    return JSON.parse(localStorage.getItem(key));
  } catch {
    return null;
  }
}

function read(key) {
  const record = parse(key);
  return record?.version === VERSION ? record : null;
}

// Returns false if the storage is full or turned off.
function write(key, record) {
  try {
    if (parse(key)?.version > VERSION) return false;
    localStorage.setItem(key, JSON.stringify({ ...record, version: VERSION }));
    return true;
  } catch {
    return false;
  }
}

export const loadSettings = () => read(SETTINGS) ?? {};
export const saveSettings = (settings) => write(SETTINGS, settings);
export const saveChat = (chat) => write(CHAT + chat.id, chat);

export function loadChat(id) {
  const chat = read(CHAT + id);
  return Array.isArray(chat?.messages) && chat.messages.length ? chat : null;
}

export function loadChats() {
  try {
    return Object.keys(localStorage).map(chatIdOf).filter(Boolean).map(loadChat).filter(Boolean);
  } catch {
    return [];
  }
}

export function deleteChat(id) {
  if (read(CHAT + id)) localStorage.removeItem(CHAT + id);
}

// Saves which replies this tab was reading as the page unloaded. Loading it again removes them,
// so that no other tab, and no duplicate of this one, resumes them.
export function leaveBookmarks(bookmarks) {
  try {
    sessionStorage.setItem(BOOKMARKS, JSON.stringify({ version: VERSION, bookmarks }));
  } catch {
    // The replies then stay unfinished.
  }
}

export function takeBookmarks() {
  try {
    const record = JSON.parse(sessionStorage.getItem(BOOKMARKS));
    sessionStorage.removeItem(BOOKMARKS);
    return record?.version === VERSION ? record.bookmarks : [];
  } catch {
    return [];
  }
}

const chatIdOf = (key) => (key?.startsWith(CHAT) ? key.slice(CHAT.length) : null);

export function onChangeInOtherTab({ chat, settings }) {
  addEventListener("storage", ({ key }) => {
    if (key === SETTINGS) settings?.();
    else if (chatIdOf(key)) chat?.(chatIdOf(key));
  });
}
