// Attaches images to the next message: by button, by pasting, and by dropping them on the page.

import { byId, element, patch, showText } from "./dom.js";

// Builds the thumbnails of a message or a draft. `urls` has what `Images.urlOf` gave for each.
export function thumbnails(images, urls, { isRemovable }) {
  return images.map(({ id, name, width, height }, index) => {
    const url = urls[index];
    const picture = url === null
      ? element("span", { class: "hint" }, `“${name}” is no longer stored`)
      : element("img", { alt: name, title: name, width, height, ...(url && { src: url }) });
    const remove = { type: "button", "data-action": "remove-image", "data-image": id, "aria-label": `Remove “${name}”` };
    return element("li", {}, picture, isRemovable && element("button", remove, "×"));
  });
}

// `blindModel` names the chosen model, if it is known not to see images.
export function drawAttachments({ draft, tree, images }, blindModel) {
  const attached = draft.imagesOf();
  patch(byId("attached"), thumbnails(attached, attached.map((image) => images.urlOf(image)), { isRemovable: true }));
  byId("attached").hidden = !attached.length;
  byId("attach").hidden = Boolean(blindModel);
  const hasImages = attached.length || tree.shown.some((message) => message.images);
  showText(byId("blind"), blindModel && hasImages ? `${blindModel} reads only text, and does not see this chat's images.` : "");
}

export function setUpAttaching({ attach, remove }) {
  const picker = byId("picker");
  byId("attach").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    attach([...picker.files]);
    picker.value = ""; // so that the same file can be picked again
  });
  byId("attached").addEventListener("click", ({ target }) => target.dataset.image && remove(target.dataset.image));
  addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs add a picture of the text that was copied.
    if (!files.length || (types.includes("text/html") && types.includes("text/plain"))) return;
    event.preventDefault();
    attach([...files]);
  });
  // Without these, a dropped file would replace the page.
  for (const name of ["dragover", "dragleave", "drop"]) {
    addEventListener(name, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      byId("composer").classList.toggle("dropping", name === "dragover");
      if (name === "drop") attach([...event.dataTransfer.files]);
    });
  }
}
