// What the browser keeps: a record for the settings, and two for each chat, its messages and its
// draft. Each has a version. A record of a later version is never read, replaced or removed.
// Images are in images.js.

const FULL = "the browser's storage is full or turned off. Deleting old chats may help.";
const NEWER = "a newer version of this page has taken over. Copy what you need, and reload.";

// Any use of the storage can throw: it may be full or turned off, or hold a damaged record.
export function attempt(action, fallback) {
  try {
    return action();
  } catch {
    return fallback;
  }
}

class Records {
  // A record is written in the earliest version that can hold it, which older pages may then read.
  constructor(prefix, version, versionOf = () => version) {
    Object.assign(this, { prefix, version, versionOf });
  }

  ids() {
    const keys = attempt(() => Object.keys(localStorage), []);
    return keys.filter((key) => key.startsWith(this.prefix)).map((key) => key.slice(this.prefix.length));
  }

  isNewer(id) {
    return this.#parse(id)?.version > this.version;
  }

  read(id = "") {
    const record = this.#parse(id);
    return record?.version <= this.version ? record : null;
  }

  // Stores a record, or removes it if `record` is null. Returns why it could not, or "".
  write(record, id = "") {
    if (this.isNewer(id)) return NEWER;
    const failure = record ? FULL : "";
    return attempt(() => {
      if (record) localStorage.setItem(this.prefix + id, JSON.stringify({ ...record, version: this.versionOf(record) }));
      else localStorage.removeItem(this.prefix + id);
      return "";
    }, failure);
  }

  onChangeInOtherTab(listener) {
    addEventListener("storage", ({ key }) => key?.startsWith(this.prefix) && listener(key.slice(this.prefix.length)));
  }

  #parse(id) {
    return attempt(() => JSON.parse(localStorage.getItem(this.prefix + id)), null);
  }
}

export const storedSettings = new Records("paceline.settings", 1);
export const storedChats = new Records("paceline.chat.", 3, ({ messages }) => (messages.some(({ images }) => images) ? 3 : 2));
export const storedDrafts = new Records("paceline.draft.", 2, ({ images }) => (images ? 2 : 1));
