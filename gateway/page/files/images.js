// The images of messages and drafts. Those hold only { id, name, width, height }. The files are in
// IndexedDB, since a few photos would fill localStorage.

import { randomId } from "./api.js";

const MAX_PIXELS = 2 ** 22; // the gateway scales down to as many, by default
const MAX_BYTES = 2 ** 20; // of a file that is kept as it is, or without loss
const KEPT_TYPES = ["image/jpeg", "image/png", "image/webp"];
// Another tab's draft may name an image this young before this tab can see that draft.
const YOUNG_MS = 60_000;
const UNSAVED = "the browser's storage for images is full or turned off. Deleting old chats may help.";

// Opened at first use, so that a browser with no images has no database.
let database;

async function inStore(mode, action) {
  database ??= new Promise((resolve, reject) => {
    const opening = indexedDB.open("paceline", 1);
    opening.onupgradeneeded = () => opening.result.createObjectStore("images").createIndex("savedAt", "savedAt");
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
  const transaction = (await database).transaction("images", mode);
  const request = action(transaction.objectStore("images"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request?.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export class Images {
  #files = new Map(); // by id, the promise of a blob, or of null if it is lost
  #urls = new Map();
  #unsaved = new Set();
  #adding = null; // the id of one that no draft names yet

  constructor(onChange) {
    this.onChange = onChange;
  }

  // Takes in a file that the user has picked. Throws an error that a person can read.
  async add(file) {
    const name = file.name || "image";
    const bitmap = await createImageBitmap(file).catch(() => null); // upright, by its EXIF tag
    if (!bitmap) throw new Error(`“${name}” is not an image that this browser can read. JPEG, PNG and WebP work.`);
    const { blob, width, height } = await shrunk(file, bitmap).finally(() => bitmap.close());
    const id = (this.#adding = randomId());
    this.#files.set(id, Promise.resolve(blob));
    await this.#save(id);
    this.#adding = null;
    return { id, name, width, height };
  }

  // Returns the address for an <img>: undefined while it loads, and null if the image is lost.
  urlOf({ id }) {
    if (!this.#urls.has(id)) {
      this.#urls.set(id, undefined);
      this.#fileOf(id).then((blob) => {
        this.#urls.set(id, blob && URL.createObjectURL(blob));
        this.onChange();
      });
    }
    return this.#urls.get(id);
  }

  // Resolves to the image as a part of a chat completion's message.
  async partOf({ id }) {
    const blob = await this.#fileOf(id);
    if (!blob) return { type: "text", text: "(image left out: the browser no longer has it)" };
    const reader = new FileReader();
    await new Promise((resolve) => Object.assign(reader, { onloadend: resolve }).readAsDataURL(blob));
    return { type: "image_url", image_url: { url: reader.result } };
  }

  whyUnsaved(images) {
    return images.some(({ id }) => this.#unsaved.has(id)) ? UNSAVED : "";
  }

  // Deletes each file whose id is not in the text that `references` returns. That may make room for
  // those that could not be saved.
  async forgetUnused(references) {
    try {
      if (!(await indexedDB.databases()).some(({ name }) => name === "paceline")) return;
      const old = await inStore("readonly", (store) => store.index("savedAt").getAllKeys(IDBKeyRange.upperBound(Date.now() - YOUNG_MS)));
      const text = references();
      const unused = [...old, ...this.#files.keys()].filter((id) => id !== this.#adding && !text.includes(id));
      await inStore("readwrite", (store) => unused.forEach((id) => store.delete(id)));
      for (const id of unused) {
        URL.revokeObjectURL(this.#urls.get(id) ?? "");
        for (const each of [this.#files, this.#urls, this.#unsaved]) each.delete(id);
      }
    } catch {
      return; // the storage is turned off
    }
    for (const id of [...this.#unsaved]) await this.#save(id);
    this.onChange();
  }

  #fileOf(id) {
    if (!this.#files.has(id)) {
      const stored = inStore("readonly", (store) => store.get(id));
      this.#files.set(id, stored.then(({ bytes, type }) => new Blob([bytes], { type })).catch(() => null));
    }
    return this.#files.get(id);
  }

  // Safari's private windows store bytes, but no blobs.
  async #save(id) {
    const blob = await this.#files.get(id);
    const record = { bytes: await blob.arrayBuffer(), type: blob.type, savedAt: Date.now() };
    await inStore("readwrite", (store) => store.put(record, id)).then(
      () => this.#unsaved.delete(id),
      () => this.#unsaved.add(id),
    );
  }
}

// Every turn sends all of a chat's images again, so a photo is made small here, once.
async function shrunk(file, bitmap) {
  const scale = Math.min(1, Math.sqrt(MAX_PIXELS / (bitmap.width * bitmap.height)));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.floor(side * scale)));
  if (scale === 1 && file.size <= MAX_BYTES && KEPT_TYPES.includes(file.type)) {
    return { blob: new Blob([await file.arrayBuffer()], { type: file.type }), width, height };
  }
  const canvas = new OffscreenCanvas(width, height);
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  const lossless = file.type !== "image/jpeg" && (await canvas.convertToBlob());
  const blob = lossless?.size <= MAX_BYTES ? lossless : await canvas.convertToBlob({ type: "image/jpeg", quality: 0.9 });
  return { blob, width, height };
}
