// Tell how an action went, and later what became of a request that had to queue.

import { byId, el, words } from "./dom.js";
import { lookUp, standing } from "./sentences.js";
import { ask } from "./server.js";

const RESULT_MS = 15_000;

const queued = new Map(JSON.parse(sessionStorage.getItem("queued"))); // names by key; it outlasts a reload
const save = () => sessionStorage.setItem("queued", JSON.stringify([...queued]));

let lastResult;

/** It stays until it is dismissed, as the viewer may be away. */
function notify(text) {
  const dismiss = el("button.small", { type: "button" }, "Dismiss");
  const notice = el("p", {}, words(text), dismiss);
  dismiss.onclick = () => notice.remove();
  byId("notices").append(notice);
  return notice;
}

export function showResult(text) {
  lastResult?.remove();
  const notice = (lastResult = notify(text));
  setTimeout(() => notice.remove(), RESULT_MS);
}

export function watchRequest(key, name) {
  queued.set(key, name);
  save();
}

/** Gives whether it was being watched. */
export function forgetRequest(key) {
  const known = queued.delete(key);
  save();
  return known;
}

export async function checkRequests(machine) {
  for (const [key, name] of queued) {
    if (lookUp({ key, name }, machine).waiter) continue;
    const path = `holds/${encodeURIComponent(name)}?${new URLSearchParams({ key })}`;
    const { hold, ended } = await ask(path).catch(() => ({})); // the next snapshot asks again
    if ((hold?.held_since || ended) && forgetRequest(key)) {
      const how = { true: "was served, and has ended", false: "did not get its GPUs", null: "has ended" };
      notify(hold ? `Served: ${standing(hold, machine)}` : `${name} ${how[ended.served]}: ${ended.reason}.`);
    }
  }
}
