// What an action would do, and what it has done.

import { duration, list, moment, plural, secondsBetween, size, sum } from "./format.js";
import { end } from "./rows.js";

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
export function lookUp({ key, name }, machine) {
  const isIt = (each) => each.key === key && each.name === name;
  const rows = machine.rows.flatMap((row) => [row, ...row.jobs]).filter(isIt);
  const running = [...new Set(rows.flatMap((row) => row.jobs.map((job) => job.name)))];
  const waiter = machine.lines.flatMap((line) => line.waiters).find(isIt);
  const line = machine.lines.find((each) => each.hold === name && each.uid === (rows[0] ?? waiter)?.uid);
  return { rows, running, waiter, waiting: rows[0]?.waiting_jobs || line?.length || 0 };
}

export function beforeStop(target, machine) {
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

export function beforeExtend(target, machine) {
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

export function limits({ most_gpus, most_seconds, idle_timeout_seconds }) {
  return sentences(
    most_gpus !== null && `You may have ${plural(most_gpus, "GPU")} in all.`,
    most_seconds && `A hold may last ${duration(most_seconds)}.`,
    idle_timeout_seconds && `It ends once it is unused for ${duration(idle_timeout_seconds)}.`,
  );
}

// After: from the hold's status in an answer

export function standing(hold, machine) {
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
export function afterStop({ hold, result }, whenDone, machine) {
  const gpus = extent(hold.gpus, machine);
  const left = hold.waiting_jobs > 0 && `That leaves ${plural(hold.waiting_jobs, "waiting job")} not run; ${WAY_BACK}`;
  const later = result === "draining";
  if (whenDone && later) return `${hold.name} gives up ${hold.held_since ? gpus : "its GPUs"} when its jobs are done.`;
  if (hold.phase === "queued") return sentences(`${hold.name} has left the queue.`, left);
  if (hold.for_job) return `Cancelled ${hold.name} on ${gpus}.`;
  if (later) return sentences(`${hold.name} gives up ${gpus} when the work on it ends.`, left);
  return sentences(`Stopped ${hold.name}, which had ${gpus}.`, left);
}
