// Builds and updates elements. A string only ever becomes a text node.

export const byId = (id) => document.getElementById(id);

export const isTouch = matchMedia("(pointer: coarse)");

export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

// Gives `parent` these children, and keeps the nodes that match. So a selection, the focus and a
// click under way all survive a stream.
export function patch(parent, wanted) {
  const present = [...parent.childNodes];
  wanted.forEach((node, index) => {
    const old = present[index];
    if (!old) parent.append(node);
    else if (old instanceof Text && node instanceof Text) patchText(old, node.data);
    else if (old.cloneNode().isEqualNode(node.cloneNode())) patch(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
  for (const old of present.slice(wanted.length)) old.remove();
}

function patchText(node, text) {
  if (!text.startsWith(node.data)) node.data = text;
  else if (text !== node.data) node.appendData(text.slice(node.length));
}

// Shows a node with this text, or hides it if there is none.
export function showText(node, text) {
  patch(node, [new Text(text)]);
  node.hidden = !text;
}

// Has a screen reader say this.
export function say(text) {
  byId("announcer").textContent = text;
}

// Returns whether a key press sends a message, and if so keeps it from starting a new line.
export function sendsMessage(event) {
  // Safari ends an input method's composition just before the Enter that confirms it.
  const isComposing = event.isComposing || event.keyCode === 229;
  const sends = event.key === "Enter" && !event.shiftKey && !isComposing && !isTouch.matches;
  if (sends) event.preventDefault();
  return sends;
}

export async function copy(text, button) {
  // The clipboard API exists only on localhost and over HTTPS.
  const isCopied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
  button.textContent = isCopied || copyByCommand(text) ? "Copied" : "Cannot copy";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

function copyByCommand(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return isCopied;
}
