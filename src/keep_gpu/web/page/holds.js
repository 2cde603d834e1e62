// A hold in one line, the queue, and the holds that are on none of the listed GPUs.

import { el, words } from "./dom.js";
import { duration, secondsBetween } from "./format.js";

export const userName = (user) => words(user ?? "unknown user", ".user");

export const waiters = (machine) => machine.holds.filter((hold) => hold.phase === "queued");

/** What follows the name in a row, or a waiter's: its time, note, job and, for its owner, buttons. */
export function holdDetails(hold, machine, me) {
  const left = hold.expires_at && duration(secondsBetween(machine.taken_at, hold.expires_at));
  const odd = hold.phase ?? "unresponsive";
  const isJob = hold.for_job ?? hold.kind === "job";
  return [
    left && el("span.left", {}, `${left} left`),
    ["unresponsive", "allocating", "draining"].includes(odd) && el("span.state-idle", {}, odd),
    hold.note && el("q.faint", { title: hold.note }, words(hold.note)),
    hold.command && !hold.jobs?.length && el("code.faint", { title: hold.command }, words(hold.command)),
    me?.uid === hold.uid && el("span.controls", {}, !isJob && button("Extend", hold), button("Stop", hold)),
  ];
}

/** The rows of holds, each followed by its jobs'. */
export const holdRows = (rows) => rows.filter((row) => row.kind !== "process").flatMap((row) => [row, ...row.jobs]);

function button(label, hold) {
  const attributes = {
    type: "button",
    "aria-label": `${label} ${hold.name}`,
    "data-action": label.toLowerCase(),
    "data-hold": hold.name,
  };
  return el("button.small", attributes, label);
}

export function queue(machine, me) {
  const place = (hold) => hold.queue_position ?? Number.MAX_SAFE_INTEGER;
  const waiting = waiters(machine).sort((a, b) => place(a) - place(b));
  if (!waiting.length) return el("p.faint", {}, "Nobody is waiting.");
  return el("ul", {}, waiting.map((hold) => waiter(hold, machine, me)));
}

function waiter(hold, machine, me) {
  const waited = hold.started_at && duration(secondsBetween(hold.started_at, machine.taken_at));
  const obstacles = hold.gpus
    .filter((gpu) => gpu.index !== null && gpu.reason && gpu.reason !== hold.reason)
    .map((gpu) => `GPU ${gpu.index}: ${gpu.reason}`);
  const reason = [hold.reason, ...obstacles].filter(Boolean).join("; ");
  return el(
    "li.waiter",
    {},
    el("span.place", { title: "Place among those who want the same GPUs" }, `${hold.queue_position ?? "?"}`),
    el(
      "div.occupant",
      {},
      userName(hold.user),
      words(hold.name),
      hold.borrows_from && el("span.faint", {}, "on ", words(hold.borrows_from)),
      waited && el("span.faint", {}, `waiting ${waited}`),
      holdDetails(hold, machine, me),
    ),
    el("p.reason", { title: reason }, words(reason)),
  );
}

/** Holds on GPUs that the server does not see. Null if there are none. */
export function elsewhere(machine, me) {
  const rows = holdRows(machine.rows.filter((row) => !machine.gpus.some((gpu) => gpu.uuid === row.uuid)));
  const others = [...new Map(rows.map((row) => [`${row.uid}/${row.name}`, row])).values()]; // once each
  if (!others.length) return null;
  const line = (hold) =>
    el(
      "li.occupant.owner-none",
      {},
      el("i.key.hatched"),
      userName(hold.user),
      words(hold.name),
      el("span.faint", {}, hold.simulated ? "on pretend GPUs of its own" : "on no GPU listed here"),
      holdDetails(hold, machine, me),
    );
  return el("ul", {}, others.map(line));
}
