// Reads chats of version 1, which were plain lists. Such a chat is rewritten only when it changes.

import { attempt } from "./store.js";

// The page of version 1 noted here, as it unloaded, which replies it was reading.
const BOOKMARKS = "paceline.bookmarks";
const bookmarks = attempt(() => new Map(JSON.parse(sessionStorage.getItem(BOOKMARKS)).bookmarks), new Map());
attempt(() => sessionStorage.removeItem(BOOKMARKS));

// Returns a stored chat's messages as `Tree` holds them. The ids are the same in every tab.
export function messagesOf(record) {
  const messages = Array.isArray(record?.messages) ? record.messages.filter((message) => message?.role || message?.id) : [];
  if (record?.version !== 1) return messages;
  const chain = messages.map((message, index) => ({ ...message, id: `${index}`, parent: index ? `${index - 1}` : null, chosen: 0 }));
  const bookmark = bookmarks.get(record.id);
  const last = chain.at(-1);
  if (!last || bookmark?.count !== chain.length) return chain;
  const request = { id: bookmark.id, eventId: bookmark.eventId, sentAt: 0 };
  // A regenerated reply was not saved until it had text.
  if (!bookmark.isSaved) chain.push({ id: request.id, parent: last.parent, chosen: 1, role: "assistant", content: "", origins: [], figures: {}, request });
  else if (!last.finish && last.content.length === bookmark.length) last.request = request;
  return chain;
}
