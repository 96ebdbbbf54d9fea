// Shares the connections to the gateway among all tabs. Over HTTP/1.1 a browser opens only six to a
// host, and with a stream on each, Stop would have to wait. So tabs tell each other which replies
// they are reading, and only a few may keep a stream open. Web Locks would need HTTPS.

import { randomId } from "./api.js";

const MAX_STREAMS = 4;
const ANSWER_MS = 500; // by then, every other tab has answered a new one

const channel = new BroadcastChannel("paceline.readers.1");
const thisTab = randomId();
const replies = new Set();
const readersByTab = new Map();

// Tells the other tabs what this one is reading. Call it whenever a reply's `isWatched` changes.
export function announce() {
  const readers = [...replies].map(({ id, since, isWatched }) => ({ id, since, isWatched }));
  channel.postMessage({ tab: thisTab, readers });
  for (const reply of replies) reply.shareConnection();
}

export function startReading(reply) {
  replies.add(reply);
  announce();
}

export function endReading(reply) {
  replies.delete(reply);
  announce();
}

const allReaders = () => [...replies, ...[...readersByTab.values()].flat()];

export const hasReader = (id) => allReaders().some((reader) => reader.id === id);

// Replies that are on the screen come first, and then the oldest.
export function mayKeepStream(reply) {
  const ranked = allReaders().sort((a, b) => b.isWatched - a.isWatched || a.since - b.since);
  return ranked.indexOf(reply) < MAX_STREAMS;
}

// Calls `onUnread` whenever a reply may have no reader: after loading, and when a tab closes.
export function joinTabs(onUnread) {
  channel.addEventListener("message", ({ data: { tab, readers, isNew, hasLeft } }) => {
    readersByTab.set(tab, readers);
    if (isNew) announce();
    if (hasLeft) setTimeout(onUnread, ANSWER_MS);
    for (const reply of replies) reply.shareConnection();
  });
  channel.postMessage({ tab: thisTab, readers: [], isNew: true });
  setTimeout(onUnread, ANSWER_MS);
  document.addEventListener("visibilitychange", announce);
  addEventListener("pagehide", () => {
    replies.clear();
    channel.postMessage({ tab: thisTab, readers: [], hasLeft: true });
  });
}
