// What the owner of the token can do, and what the page says before and after.

import { byId, el, refocus, update, words } from "./dom.js";
import { duration, list, moment, plural, secondsBetween, size, sum } from "./format.js";
import { end } from "./machine.js";
import { act, ask } from "./server.js";

// Start, extend and stop one's own holds.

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
    const answer = await act("holds", key, { ...fields, wait: "wait" in fields });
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

// Tell how an action went, and later what became of a request that had to queue.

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

function showResult(text) {
  lastResult?.remove();
  const notice = (lastResult = notify(text));
  setTimeout(() => notice.remove(), RESULT_MS);
}

function watchRequest(key, name) {
  queued.set(key, name);
  save();
}

/** Gives whether it was being watched. */
function forgetRequest(key) {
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

// What an action would do, and what it has done.

const WAY_BACK = "“keep-gpu rerun --unfinished” queues them again.";
const GONE = "It is no longer listed, and has probably ended.";

const sentences = (...parts) => parts.filter(Boolean).join(" ");

/** Such as `GPUs 0 and 1 (40 GiB)`. A hold may number them otherwise than the page does. */
function extent(gpus, machine) {
  const numbers = gpus.map((each) => `${machine.gpus.find((gpu) => gpu.uuid === each.uuid)?.index ?? each.uuid}`);
  const bytes = sum(gpus.map((each) => each.held_bytes ?? each.memory_bytes));
  if (!gpus.some((each) => each.uuid)) return "its GPUs";
  return `GPU${gpus.length > 1 ? "s" : ""} ${list(numbers)}${bytes ? ` (${size(bytes)} held)` : ""}`;
}

// Before: from the snapshot

/** All that the snapshot has of one use of a name: a row for each GPU, or a place in a line. */
function lookUp({ key, name }, machine) {
  const isIt = (each) => each.key === key && each.name === name;
  const rows = machine.rows.flatMap((row) => [row, ...row.jobs]).filter(isIt);
  const running = [...new Set(rows.flatMap((row) => row.jobs.map((job) => job.name)))];
  const waiter = machine.lines.flatMap((line) => line.waiters).find(isIt);
  const line = machine.lines.find((each) => each.hold === name && each.uid === (rows[0] ?? waiter)?.uid);
  return { rows, running, waiter, waiting: rows[0]?.waiting_jobs || line?.length || 0 };
}

function beforeStop(target, machine) {
  const { rows, running, waiter, waiting } = lookUp(target, machine);
  const jobs =
    waiting > 0 && `Its ${plural(waiting, "waiting job")} will not run, unless you stop it when its jobs are done.`;
  if (!rows.length && !waiter) return GONE;
  if (!rows.length) return sentences(`This takes it out of the queue${waiter.is_job ? ": it will not run" : ""}.`, jobs);
  if (rows[0].kind === "job") return `This cancels the running job ${target.name} on ${extent(rows, machine)}.`;
  const last = running.length ? `once ${list(running)} ${running.length > 1 ? "have" : "has"} run to the end` : null;
  const when = last ?? (["lent", "draining"].includes(rows[0].phase) ? "once its loan has ended" : "now");
  return sentences(`This gives up ${extent(rows, machine)} ${when}.`, jobs);
}

function beforeExtend(target, machine) {
  const { rows: [row], waiter } = lookUp(target, machine);
  if (!row) return waiter ? "It is queued. This adds to its time; if it has no end, this sets one." : GONE;
  if (!row.phase) return "It does not answer, so its end is unknown.";
  return sentences(
    row.expires_at
      ? `It expires at ${moment(row.expires_at)}.`
      : "It has no end. This sets one, so it will end that long from now.",
    row.reason && `Note: ${row.reason}.`,
    row.ends_by === "idle" && `Extended or not, it ${end(row, machine)}.`,
  );
}

function limits({ most_gpus, most_seconds, idle_timeout_seconds }) {
  return sentences(
    most_gpus !== null && `You may have ${plural(most_gpus, "GPU")} in all.`,
    most_seconds && `A hold may last ${duration(most_seconds)}.`,
    idle_timeout_seconds && `It ends once it is unused for ${duration(idle_timeout_seconds)}.`,
  );
}

// After: from the hold's status in an answer

function standing(hold, machine) {
  if (!hold.held_since) {
    const { count, size: each, seconds } = hold.asked ?? {};
    const asked = [count ? plural(count, "GPU") : "GPUs", each, seconds && duration(seconds)];
    return `${hold.name} is queued for ${asked.filter(Boolean).join(", ")}.`;
  }
  const left = hold.expires_at && duration(secondsBetween(machine.taken_at, hold.expires_at));
  const until = left ? `until ${moment(hold.expires_at)}, which is in ${left}` : "with no end";
  return `${hold.name} has ${extent(hold.gpus, machine)} ${until}.`;
}

/** `hold` is as it was before. */
function afterStop({ hold, result }, whenDone, machine) {
  const gpus = extent(hold.gpus, machine);
  const dropped = hold.for_job ? 0 : hold.waiting_jobs;
  const left = dropped > 0 && `That leaves ${plural(dropped, "waiting job")} not run; ${WAY_BACK}`;
  const later = result === "draining";
  if (whenDone && later) return `${hold.name} gives up ${hold.held_since ? gpus : "its GPUs"} when its jobs are done.`;
  if (hold.phase === "queued") return sentences(`${hold.name} has left the queue.`, left);
  if (hold.for_job) return `Cancelled ${hold.name} on ${gpus}.`;
  if (later) return sentences(`${hold.name} gives up ${gpus} when the work on it ends.`, left);
  return sentences(`Stopped ${hold.name}, which had ${gpus}.`, left);
}
