// Start, extend and stop one's own holds.

import { byId, refocus, update } from "./dom.js";
import { duration } from "./format.js";
import { forgetRequest, showResult, watchRequest } from "./notices.js";
import { afterStop, beforeExtend, beforeStop, limits, lookUp, standing } from "./sentences.js";
import { act, ask } from "./server.js";

const SUGGESTED_HOURS = 2; // so that a hold has no end only on purpose

let machine; // gives the latest snapshot
let shown = null; // the open dialog, with its `action`, and its hold's `name` and `key` or the `defaults`

export function enableDialogs(latest) {
  machine = latest;
  document.addEventListener("click", (event) => {
    const button = event.target.closest("[data-action]");
    if (button) open(button);
  });
  // What has been sent cannot be called back. Browsers let a page refuse `cancel` only once.
  document.addEventListener("keydown", (event) => event.key === "Escape" && isBusy() && event.preventDefault());
}

const part = (selector) => shown.dialog.querySelector(selector);
const isBusy = () => shown?.dialog.ariaBusy === "true";

async function open(button) {
  const { action, name, key = "" } = button.dataset;
  const dialog = byId(`${action}-dialog`);
  const defaults = action === "start" && (await ask("defaults").catch((error) => showResult(error.message)));
  if (defaults === undefined || shown?.dialog.open || isBusy()) return;
  shown = { dialog, action, name, key, defaults };
  part("form").reset();
  if (defaults) showDefaults(defaults);
  part(".target")?.replaceChildren(name);
  part(".cancel").onclick = () => dialog.close();
  dialog.oncancel = () => !isBusy();
  dialog.onclose = () => refocus(button);
  dialog.onsubmit = submit;
  showProblem(null);
  refreshDialog();
  dialog.showModal();
}

function showDefaults(defaults) {
  const placeholders = {
    count: defaults.count ?? "1, or all named",
    gpus: defaults.gpus?.join(",") ?? "any",
    vram: defaults.vram,
    for: defaults.for_seconds ? duration(defaults.for_seconds) : "until stopped",
    note: defaults.note ?? "",
    name: defaults.name ?? "a generated one",
  };
  for (const [field, text] of Object.entries(placeholders)) part(`[name=${field}]`).placeholder = text;
  if (!defaults.for_seconds) part("[name=for]").value = `${SUGGESTED_HOURS}h`;
  update(part(".hint"), limits(defaults));
}

/** A dialog may be open for long, so what it says follows the machine. */
export function refreshDialog() {
  if (!shown?.key || isBusy()) return;
  update(part(".hint"), (shown.action === "stop" ? beforeStop : beforeExtend)(shown, machine()));
  const { running, waiting } = lookUp(shown, machine());
  part("[value=stop-when-done]")?.toggleAttribute("hidden", !running.length && !waiting);
}

async function submit(event) {
  event.preventDefault();
  if (isBusy()) return;
  const fields = Object.fromEntries([...new FormData(event.target)].filter(([, value]) => value.trim()));
  showProblem(null);
  setBusy(true);
  try {
    const [{ repeated }, sentence] = await send(event.submitter.value, fields, shown);
    showResult(repeated ? `That had been done already. ${sentence}` : sentence);
    shown.dialog.close();
  } catch (error) {
    showProblem(error);
  } finally {
    setBusy(false);
  }
}

/** Gives the answer, and the sentence to show. */
async function send(verb, fields, { name, key, defaults }) {
  if (verb === "start") {
    const named = fields.gpus || defaults.gpus || defaults.count;
    const count = fields.count ?? (named ? null : "1"); // never the whole machine by accident
    const answer = await act("holds", key, { ...fields, count, wait: "wait" in fields });
    if (!answer.hold.held_since) watchRequest(answer.key, answer.hold.name);
    return [answer, standing(answer.hold, machine())];
  }
  const answer = await act(`holds/${encodeURIComponent(name)}/${verb}`, key, fields);
  if (verb === "extend") return [answer, standing(answer.hold, machine())];
  forgetRequest(key);
  return [answer, afterStop(answer, verb === "stop-when-done", machine())];
}

function setBusy(busy) {
  shown.dialog.ariaBusy = busy;
  if (busy) update(part(".cancel"), "Working…");
  part(".cancel").disabled = busy;
}

function showProblem(error) {
  const unanswered = error && !error.status;
  const input = error?.field && part(`[name=${error.field}]`);
  for (const each of shown.dialog.querySelectorAll("input")) {
    each.ariaInvalid = each === input ? "true" : null;
    each.setAttribute("aria-errormessage", part(".problem").id);
  }
  let text = error?.message;
  if (unanswered) text += " It may have been done. Try again: it will not be done twice.";
  if (input?.type === "checkbox") text = `${error.problem}.\nTick the box to queue.`;
  else if (input) text = `${input.labels[0].querySelector("span").textContent}: ${error.problem}`;
  update(part(".problem"), text);
  update(part(".cancel"), unanswered ? "Close" : part(".cancel").dataset.label);
  input?.focus();
}
