// The side panel that shows every slot of every worker. It polls only while it can be seen.

import { pause } from "./api.js";
import { byId, element, patch } from "./dom.js";

const POLL_MS = 500;
const STATES = { idle: "Free", prompt: "Processing a prompt", decode: "Writing", paused: "Waiting for memory" };

export async function followFleet(api) {
  for (;;) {
    if (!byId("fleet").hidden && !document.hidden) {
      patch(byId("workers"), await api.get("slots").then(fleetParts, failureParts));
    }
    await pause(POLL_MS);
  }
}

function failureParts({ status, message }) {
  if (status === 401) return [element("p", { class: "hint" }, "Enter the key to see the fleet.")];
  return [element("p", { class: "error" }, message)];
}

function fleetParts(slots) {
  const busy = slots.filter((slot) => slot.is_processing).length;
  const summary = slots.length
    ? `${busy} of ${slots.length} slots busy`
    : "No worker is serving a model. One may still be loading.";
  const workers = [...Map.groupBy(slots, (slot) => slot.worker).values()];
  return [element("p", { class: "hint" }, summary), ...workers.map(workerCard)];
}

function workerCard(slots) {
  const { worker, model, n_ctx: cells } = slots[0];
  const used = slots[0].pool_used_cells ?? slots.reduce((sum, slot) => sum + slot.kv_cells, 0);
  return element(
    "section",
    { class: "worker" },
    element("h3", {}, model),
    element("p", { class: "hint" }, worker),
    element("ul", {}, ...slots.map(slotLine)),
    element("progress", { value: used, max: cells, "aria-label": "KV cells in use" }),
    element("span", { class: "hint" }, `${used.toLocaleString()} of ${cells.toLocaleString()} KV cells`),
  );
}

function slotLine({ state, kv_cells: cells }) {
  const count = cells && element("span", { class: "hint" }, `${cells.toLocaleString()} cells`);
  return element("li", { class: `slot ${state}` }, STATES[state] ?? state, count);
}
