// A chat's messages, as a tree. An edit or a regenerated reply is a sibling of the message that it
// replaces, called a version, so each version keeps what followed it. A message has:
//
//   id, parent      the parent is null for a first message, and always comes earlier in the list
//   role, content   a reply has more: see reply.js
//   images          of a user's message, if it has any: see images.js
//   chosen          of several versions, the one with the highest number is shown
//   isDeleted       only the id and parent are left, and its children count as its parent's
//
// Messages are only added, lengthened, finished and deleted. So the copies of two tabs can always
// be merged, and neither overwrites the other.

import { randomId } from "./api.js";

export const isUnderWay = (message) => Boolean(message.request) && !message.finish;

export class Tree {
  all = [];
  shown = []; // the conversation: from the root, the chosen version of each message
  #children = new Map();
  #parents = new Map();

  childrenOf = (message) => this.#children.get(message) ?? [];
  parentOf = (message) => this.#parents.get(message);
  versionsOf = (message) => this.childrenOf(this.parentOf(message));

  // The messages that lead to this one.
  before(message) {
    const path = [];
    while ((message = this.parentOf(message))) path.push(message);
    return path.reverse();
  }

  add(parent, fields) {
    const message = { id: randomId(), parent: parent?.id ?? null, chosen: 0, ...fields };
    this.all.push(message);
    this.choose(message);
    return message;
  }

  choose(message) {
    message.chosen = 1 + this.all.reduce((highest, { chosen = 0 }) => Math.max(highest, chosen), 0);
    this.#index();
  }

  delete(messages) {
    messages.forEach(erase);
    this.#index();
  }

  // Takes in what another copy has. `isBeingRead` tells the replies that this tab is streaming.
  merge(messages, isBeingRead) {
    const ours = new Map(this.all.map((message) => [message.id, message]));
    for (const theirs of messages) {
      const message = ours.get(theirs.id);
      if (!message) {
        this.all.push(theirs);
        ours.set(theirs.id, theirs);
      } else if (theirs.isDeleted) erase(message);
      else if (!message.isDeleted) mergeMessage(message, theirs, isBeingRead(message));
    }
    this.#index();
  }

  // What to store over a copy that was just merged. `merge` leaves out the text that a stream here
  // has yet to reach, and that text must stay stored.
  withLongerReplies(messages) {
    const copies = new Map(messages.map((message) => [message.id, message]));
    return this.all.map((ours) => {
      const theirs = copies.get(ours.id);
      return theirs?.origins?.length > ours.origins?.length ? { ...theirs, chosen: ours.chosen } : ours;
    });
  }

  // Whether another copy lacks a message, an ending or a deletion that this one has.
  isAheadOf(messages) {
    const copies = new Map(messages.map((message) => [message.id, message]));
    return this.all.some(({ id, finish, isDeleted }) => {
      const copy = copies.get(id);
      return copy ? (finish && !copy.finish) || (isDeleted && !copy.isDeleted) : !isDeleted;
    });
  }

  #index() {
    const nearest = new Map(); // for each id, its message or else the nearest ancestor that is left
    this.#parents = new Map();
    for (const message of this.all) {
      const parent = nearest.get(message.parent) ?? null;
      nearest.set(message.id, message.isDeleted ? parent : message);
      if (!message.isDeleted) this.#parents.set(message, parent);
    }
    this.#children = Map.groupBy(this.#parents.keys(), this.parentOf);
    this.shown = [];
    for (let versions = this.childrenOf(null); versions.length; versions = this.childrenOf(this.shown.at(-1))) {
      this.shown.push(versions.reduce((best, each) => (each.chosen >= best.chosen ? each : best)));
    }
  }
}

function erase(message) {
  for (const name of Object.keys(message)) if (name !== "id" && name !== "parent") delete message[name];
  message.isDeleted = true;
}

function mergeMessage(ours, theirs, isBeingRead) {
  ours.chosen = Math.max(ours.chosen, theirs.chosen);
  if (ours.role === "user") return;
  // A stream adds to the text from its own position, so the text must not move ahead of it.
  const isLonger = theirs.origins.length > ours.origins.length && (theirs.finish || !isBeingRead);
  const { content, origins, request, finish, error, isOutage } = theirs;
  if (isLonger) Object.assign(ours, { content, origins, request });
  if (finish && (isLonger || !ours.finish)) Object.assign(ours, { finish, error, isOutage });
  ours.figures = isLonger ? { ...ours.figures, ...theirs.figures } : { ...theirs.figures, ...ours.figures };
}
