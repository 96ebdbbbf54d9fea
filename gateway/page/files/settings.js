// The settings and their dialog. A field is saved as it is typed, unless it is invalid.

import { byId, element } from "./dom.js";
import { loadSettings, onChangeInOtherTab, saveSettings } from "./store.js";

export class Settings {
  #form = byId("settings-form");
  #fields = [...this.#form.elements].filter((field) => field.name);
  #values = loadSettings();
  #valuesAtOpen = {};
  #models = [];

  constructor(onChange) {
    this.onChange = onChange;
    this.#form.addEventListener("input", ({ target }) => {
      const { name, value, validity } = target;
      this.set(name, validity.valid ? value.trim() : this.#valuesAtOpen[name]);
    });
    onChangeInOtherTab({ settings: () => this.#replace(loadSettings()) });
  }

  get(name) {
    return this.#values[name];
  }

  set(name, value) {
    this.#replace({ ...this.#values, [name]: value });
    saveSettings(this.#values);
  }

  // The number fields have the API's names. An empty one is left to the server.
  get requestFields() {
    const numbers = this.#fields
      .filter(({ type, name }) => type === "number" && this.get(name))
      .map(({ name }) => [name, Number(this.get(name))]);
    return { model: this.get("model") || this.#models[0], ...Object.fromEntries(numbers) };
  }

  async open(api, focus) {
    this.#valuesAtOpen = this.#values;
    this.#listModels();
    for (const field of this.#fields) field.value = this.get(field.name) ?? "";
    byId("settings").showModal();
    this.#form.elements[focus]?.focus();
    await this.findModels(api);
  }

  async findModels(api) {
    const list = await api.get("v1/models").catch(() => null);
    if (list) this.#models = list.data.map((model) => model.id);
    this.#listModels();
  }

  #listModels() {
    const chosen = this.get("model") ?? "";
    const options = [["", "The first that is served"], ...this.#models.map((name) => [name, name])];
    if (chosen && !this.#models.includes(chosen)) options.push([chosen, `${chosen} (not served)`]);
    const select = this.#form.elements.model;
    select.replaceChildren(...options.map(([value, label]) => element("option", { value }, label)));
    select.value = chosen;
  }

  #replace(values) {
    this.#values = values;
    this.onChange();
  }
}
