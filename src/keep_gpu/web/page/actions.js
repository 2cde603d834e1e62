// What the owner of the token can do, and what the page says before and after.

import { byId, el, refocus, update, words } from "./dom.js";
import { duration, list, moment, plural, secondsBetween, size, sum } from "./format.js";
import { end } from "./machine.js";
import { act, ask } from "./server.js";

// Start, extend and stop one's own holds.

const SUGGESTED_HOURS = 2; // so that a hold has no end only on purpose
const DOUBLE_TAP_MS = 600;

let machine; // gives the latest snapshot
let shown = null; // the open dialog, with its `action` and that one's `id`, and its hold's `name` and `key` or the `defaults`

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
const holdPath = (name) => `holds/${encodeURIComponent(name)}`;
const newId = () => crypto.getRandomValues(new Uint32Array(3)).join("-");
const isBusy = () => shown?.dialog.ariaBusy === "true";

async function open(button) {
  const { action, name, key = "" } = button.dataset;
  const dialog = byId(`${action}-dialog`);
  const defaults = action === "start" && (await ask("defaults").catch((error) => showResult(error.message)));
  if (defaults === undefined || shown?.dialog.open || isBusy()) return;
  shown = { dialog, action, name, key, defaults, id: newId() };
  part("form").reset();
  if (defaults) showDefaults(defaults);
  part(".target")?.replaceChildren(name);
  let openedAt;
  // The second tap of a double one lands on whatever the first has opened. A key has no `detail`.
  dialog.onclick = ({ detail, target, timeStamp }) => {
    if (detail && timeStamp - openedAt < DOUBLE_TAP_MS) return false;
    if (target.matches(".cancel")) dialog.close();
  };
  dialog.oncancel = () => !isBusy();
  dialog.onclose = () => refocus(button);
  dialog.onsubmit = submit;
  showProblem(null);
  if (action === "stop") update(part(".hint"), "Asking what that would do…");
  part("[value=stop-when-done]")?.toggleAttribute("hidden", true);
  dialog.showModal();
  refreshDialog();
  openedAt = performance.now();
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
export async function refreshDialog() {
  const target = shown;
  if (!target?.dialog.open || target.isAsking || isBusy()) return;
  if (target.action === "extend") update(part(".hint"), beforeExtend(target, machine()));
  if (target.action !== "stop") return;
  target.isAsking = true;
  const path = `${holdPath(target.name)}/stop?${new URLSearchParams({ key: target.key })}`;
  const { stop, "stop-when-done": later } = await ask(path).catch((error) => ({ stop: error.message }));
  target.isAsking = false;
  if (target !== shown) return;
  update(part(".hint"), stop, later && `\n\nOr, when its jobs are done: ${later}`);
  part("[value=stop-when-done]").hidden = !later;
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
    if (error.status) shown.id = newId(); // it was refused, so the next try is another action
    showProblem(error);
  } finally {
    setBusy(false);
  }
}

/** Gives the answer, and the sentence to show. */
async function send(verb, fields, { name, key, id }) {
  if (verb === "start") {
    const answer = await act("holds", { key, id }, { ...fields, wait: "wait" in fields });
    if (!answer.hold.held_since) watchRequest(answer.key, answer.hold.name);
    return [answer, standing(answer.hold, machine())];
  }
  const answer = await act(`${holdPath(name)}/${verb}`, { key, id }, fields);
  if (verb === "extend") return [answer, standing(answer.hold, machine())];
  forgetRequest(key);
  return [answer, answer.summary];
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
    const path = `${holdPath(name)}?${new URLSearchParams({ key })}`;
    const { hold, ended } = await ask(path).catch(() => ({})); // the next snapshot asks again
    if ((hold?.held_since || ended) && forgetRequest(key)) {
      const how = { true: "was served, and has ended", false: "did not get its GPUs", null: "has ended" };
      notify(hold ? `Served: ${standing(hold, machine)}` : `${name} ${how[ended.served]}: ${ended.reason}.`);
    }
  }
}

// How a hold stands. What a stop comes to is the hold's own word.

const GONE = "It is no longer listed, and has probably ended.";

const sentences = (...parts) => parts.filter(Boolean).join(" ");

/** Such as `GPUs 0 and 1 (40 GiB)`. A hold may number them otherwise than the page does. */
function extent(gpus, machine) {
  const numbers = gpus.map((each) => `${machine.gpus.find((gpu) => gpu.uuid === each.uuid)?.index ?? each.uuid}`);
  const bytes = sum(gpus.map((each) => each.held_bytes ?? each.memory_bytes));
  if (!gpus.some((each) => each.uuid)) return "its GPUs";
  return `GPU${gpus.length > 1 ? "s" : ""} ${list(numbers)}${bytes ? ` (${size(bytes)} held)` : ""}`;
}

/** What the snapshot has of one use of a name: a row, or a place in a line. */
function lookUp({ key, name }, machine) {
  const isIt = (each) => each.key === key && each.name === name;
  return { row: machine.rows.find(isIt), waiter: machine.lines.flatMap((line) => line.waiters).find(isIt) };
}

function beforeExtend(target, machine) {
  const { row, waiter } = lookUp(target, machine);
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
