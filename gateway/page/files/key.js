// The prompt for an API key. It shows while the server refuses the stored key, or the lack of one.

import { Api } from "./api.js";
import { byId, showText } from "./dom.js";

export class KeyPrompt {
  #form = byId("key-form");
  #field = byId("key");

  // `onAccepted` is called when the prompt closes because the server has taken a key.
  constructor(api, settings, onAccepted) {
    Object.assign(this, { api, settings, onAccepted });
    this.#field.addEventListener("input", () => this.#showError(""));
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#tryKey(this.#field.value.trim());
    });
  }

  // Asks the server about the stored key, and opens or closes the prompt.
  async check() {
    const key = this.settings.get("apiKey");
    const error = await this.settings.findModels(this.api);
    if (key !== this.settings.get("apiKey")) return;
    if (error?.status === 401) this.open(key ? "The saved key is not valid." : "");
    else if (!error && key && !this.#form.hidden) this.#close();
  }

  open(problem) {
    this.#form.hidden = false;
    this.#showError(problem);
    if (!byId("message").value || problem) this.#field.focus();
  }

  // A key is stored only once the server has taken it.
  async #tryKey(key) {
    if (!key) return this.open("Enter the key.");
    if (!/^[ -~]+$/.test(key)) return this.open("A key has only ASCII letters, digits and punctuation.");
    this.#showError("");
    const error = await this.settings.findModels(new Api(() => key));
    if (error?.status === 401) return this.open("That key is not valid.");
    if (error) return this.open(error.message);
    this.settings.set("apiKey", key);
    this.#close();
  }

  #close() {
    this.#form.hidden = true;
    this.#field.value = "";
    this.onAccepted();
  }

  #showError(problem) {
    showText(byId("key-error"), problem);
    this.#field.ariaInvalid = String(Boolean(problem));
  }
}
