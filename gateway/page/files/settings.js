// The settings and their dialog. A field is saved as it is typed, unless it is invalid.

import { byId, element, showText } from "./dom.js";
import { storedSettings } from "./store.js";

// What a model can do may be unknown until it has loaded.
const canChat = ({ capabilities }) => !capabilities?.length || capabilities.includes("completion");

function labelOf({ id, state = "loaded", capabilities }) {
  const notes = [capabilities?.includes("vision") && "sees images", state !== "loaded" && state].filter(Boolean);
  return notes.length ? `${id} (${notes.join(", ")})` : id;
}

export class Settings {
  #form = byId("settings-form");
  #fields = [...this.#form.elements].filter((field) => field.name);
  #values = storedSettings.read() ?? {};
  #valuesAtOpen = {};
  #models = []; // the entries of /v1/models that can chat
  #whyUnsaved = "";
  #rejected = ""; // about the invalid values with which the dialog was closed

  constructor({ onChange, onKeyChange }) {
    this.onChange = onChange;
    this.#form.addEventListener("input", ({ target }) => {
      const { name, value, validity } = target;
      this.set(name, validity.valid ? value.trim() : this.#valuesAtOpen[name]);
      this.#showProblems();
    });
    this.#form.addEventListener("submit", (event) => {
      const invalid = this.#form.querySelector(":invalid");
      if (invalid) event.preventDefault();
      invalid?.focus();
      this.#showProblems();
    });
    byId("settings").addEventListener("close", () => {
      this.#rejected = this.#invalidFields(" was not changed. ").join("\n");
      if (this.get("apiKey") !== this.#valuesAtOpen.apiKey) onKeyChange();
      onChange();
    });
    storedSettings.onChangeInOtherTab(() => {
      const key = this.get("apiKey");
      this.#values = storedSettings.read() ?? this.#values;
      if (this.get("apiKey") !== key) onKeyChange();
      onChange();
    });
  }

  get problems() {
    return [this.#rejected, this.#whyUnsaved && `The settings are not being saved: ${this.#whyUnsaved}`];
  }

  dismissProblem() {
    this.#rejected = "";
  }

  get(name) {
    return this.#values[name];
  }

  set(name, value) {
    this.#values = { ...this.#values, [name]: value };
    this.#whyUnsaved = storedSettings.write(this.#values);
    this.onChange();
  }

  saveAgain() {
    this.#whyUnsaved &&= storedSettings.write(this.#values);
  }

  // The number fields have the API's names. An empty one is left to the server.
  get requestFields() {
    const numbers = this.#fields
      .filter(({ type, name }) => type === "number" && this.get(name))
      .map(({ name }) => [name, Number(this.get(name))]);
    return { model: this.get("model") || this.#models[0]?.id, ...Object.fromEntries(numbers) };
  }

  get #model() {
    const { model } = this.requestFields;
    return this.#models.find(({ id }) => id === model);
  }

  get isModelLoaded() {
    return this.#model?.state === "loaded";
  }

  // The chosen model's name, if it does not see images. That is certain only once it has loaded.
  get blindModel() {
    return this.isModelLoaded && !this.#model.capabilities.includes("vision") ? this.#model.id : null;
  }

  async open(api) {
    this.#valuesAtOpen = this.#values;
    this.#listModels();
    for (const field of this.#fields) field.value = this.get(field.name) ?? "";
    this.dismissProblem();
    this.#showProblems();
    byId("settings").showModal();
    await this.findModels(api);
  }

  // Resolves to the error if the server gives no list, or else to null.
  async findModels(api) {
    try {
      this.#models = (await api.get("v1/models")).data.filter(canChat);
      this.#listModels();
      this.onChange();
      return null;
    } catch (error) {
      return error;
    }
  }

  #listModels() {
    const chosen = this.get("model") ?? "";
    const options = [["", "The first that is served"], ...this.#models.map((model) => [model.id, labelOf(model)])];
    if (chosen && !this.#models.some(({ id }) => id === chosen)) options.push([chosen, `${chosen} (not served)`]);
    const select = this.#form.elements.model;
    select.replaceChildren(...options.map(([value, label]) => element("option", { value }, label)));
    select.value = chosen;
  }

  #invalidFields(separator) {
    const invalid = this.#fields.filter((field) => !field.validity.valid);
    return invalid.map((field) => field.labels[0].textContent.trim() + separator + (field.title || field.validationMessage));
  }

  #showProblems() {
    showText(byId("settings-error"), [...this.#invalidFields(": "), ...this.problems].filter(Boolean).join("\n"));
  }
}
