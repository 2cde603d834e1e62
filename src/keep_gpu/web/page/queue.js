// The machine's queue, and then each hold's jobs as a group that opens.

import { el, group, words } from "./dom.js";
import { duration, plural, secondsBetween } from "./format.js";
import { controls, ownWords, userName } from "./rows.js";

export function queue(machine, me) {
  const waiters = (line) => [
    el("ol", {}, line.waiters.map((each) => waiter(each, machine, me))),
    line.length > line.waiters.length && el("p.faint", {}, `And ${line.length - line.waiters.length} more.`),
  ];
  const label = (line) => [`${plural(line.length, "job")} waiting on `, userName(line.user), "'s ", words(line.hold)];
  return [
    machine.lines.every((line) => line.hold) && el("p.faint", {}, "Nobody is waiting for the machine."),
    machine.lines.map((line) =>
      line.hold ? group(`${line.uid} ${line.hold}`, label(line), waiters(line)) : waiters(line),
    ),
  ];
}

function waiter(who, machine, me) {
  const waited = who.since ? `Waiting for ${duration(secondsBetween(who.since, machine.taken_at))}` : "Waiting";
  const due = who.served_by && secondsBetween(machine.taken_at, who.served_by);
  return el(
    "li.waiter",
    { "data-key": `${who.uid} ${who.key}` },
    el("span.place", {}, `${who.place ?? "?"}`),
    el(
      "div.occupant",
      {},
      userName(who.user),
      words(who.name, ".name"),
      who.asked && el("span", {}, "wants ", words(who.asked, ".asked")),
      who.simulated && el("span.faint", {}, "simulated"),
      ownWords(who.note, who.command),
      me?.uid === who.uid && controls(who, who.is_job),
    ),
    el("p.reason", {}, waited, who.reason && [": ", words(who.reason)], ". ", el("span.turn", {}, turn(due))),
  );
}

function turn(seconds) {
  if (seconds === null) return "Its turn cannot be told from the known ends.";
  if (seconds < 3) return "Its turn has come."; // to within the snapshot's age
  return `Served in ${duration(seconds)} at the latest, unless somebody extends.`;
}
