// The snapshot's rows: a line for each hold, job or process.

import { el, group, words } from "./dom.js";
import { duration, plural, secondsBetween, size } from "./format.js";

const COLOURS = 8;
const MOST_PROCESSES = 3; // of one GPU; the others are in a group that opens
const TONES = {
  free: ["free"],
  kept: ["kept", "allocating"],
  idle: ["held", "held, idle", "asleep"],
  used: ["in use", "running", "lent"],
};

/** A word's class. One that is not known to be well shows as trouble. */
export const toneOf = (word) => `.state-${Object.keys(TONES).find((tone) => TONES[tone].includes(word)) ?? "bad"}`;

/** By uid, so that every viewer sees a user in the same colour. */
export const colourOf = (uid) => `.owner-${uid === null ? "none" : uid % COLOURS}`;

export const userName = (user) => words(user ?? "unknown user", ".user");

/** For the rows of one GPU. */
export function rowList(rows, machine, me) {
  const folded = rows.filter((row) => row.kind === "process").slice(MOST_PROCESSES);
  const lines = (some) => el("ul", {}, some.map((row) => line(row, machine, me)));
  return [
    lines(rows.filter((row) => !folded.includes(row))),
    folded.length > 0 && group("more", `${folded.length} more`, lines(folded)),
  ];
}

function line(row, machine, me) {
  const isProcess = row.kind === "process";
  const asleep = row.asleep_since && ` for ${duration(secondsBetween(row.asleep_since, machine.taken_at))}`;
  return el(
    `li${colourOf(row.uid)}`,
    { "data-key": `${row.uid} ${row.key ?? row.pid}` },
    el(
      "div.occupant",
      {},
      !row.borrows_from && el(isProcess ? "i.key.solid" : "i.key.hatched"),
      userName(row.user),
      words(row.name ?? "?", ".name"),
      el(`span.word${toneOf(row.word)}`, {}, words(row.word), asleep),
      (isProcess || row.memory_bytes > 0) && el("span.faint", {}, size(row.memory_bytes)),
      isProcess ? el("span.faint", {}, `pid ${row.pid}`) : el("span.end", {}, end(row, machine)),
      row.waiting_jobs > 0 && el("span.faint", {}, `${plural(row.waiting_jobs, "job")} waiting`),
      row.reason && words(row.reason, ".error"),
      ownWords(row.note, !row.jobs.length && row.command),
      me?.uid === row.uid && !isProcess && controls(row, row.kind === "job"),
    ),
    row.jobs.length > 0 && el("ul.jobs", {}, row.jobs.map((job) => line(job, machine, me))),
  );
}

export function end(row, machine) {
  const left = row.ends_at && duration(secondsBetween(machine.taken_at, row.ends_at));
  const texts = {
    expiry: `${left} left`,
    idle: `ends in ${left} if it stays idle`,
    timeout: `times out in ${left}`,
    jobs: "ends after its jobs",
    "no end": "no end",
  };
  return texts[row.ends_by] ?? "end unknown";
}

export const ownWords = (note, command) => [
  note && el("q.faint", {}, words(note)),
  command && el("code.faint", {}, words(command)),
];

export function controls({ name, key }, isJob) {
  const button = (label) => {
    const data = { "data-action": label.toLowerCase(), "data-name": name, "data-key": key };
    return el("button.small", { type: "button", "aria-label": `${label} ${name}`, ...data }, label);
  };
  return el("span.controls", {}, !isJob && button("Extend"), button("Stop"));
}

/** Holds on GPUs that the server does not see. Null if there are none. */
export function elsewhere(machine, me) {
  const others = machine.rows.filter((row) => !machine.gpus.some((gpu) => gpu.uuid === row.uuid));
  const where = ({ simulated, index, uuid }) =>
    simulated ? `On pretend GPU ${index ?? "?"}` : `On ${uuid ?? "no GPU that is known"}`;
  const section = ([place, rows]) => [el("p.reason", {}, words(place)), rowList(rows, machine, me)];
  return others.length ? [...Map.groupBy(others, where)].map(section) : null;
}
