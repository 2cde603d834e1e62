// The machine as it is now: its GPUs, who is on them, and who waits.

import { el, group, words } from "./dom.js";
import { duration, gibibytes, percent, plural, secondsBetween, size, sum, watts } from "./format.js";

// The totals, and a row for each GPU.

const LABELS = { free: "Free", kept: "Kept", "in use": "In use", "held, idle": "Held, idle", failed: "Failed" };
const RARE = ["kept", "failed"]; // these have a tile only while they have a GPU
const SMALLEST_SHOWN = 0.01; // of a GPU's memory; idle cards have a little that is nobody's

export function summary({ gpus, lines }) {
  const tile = (label, value, after, classes = "") =>
    el("div", {}, el("dt", {}, label), el(`dd${classes}`, {}, `${value}`, el("small", {}, after)));
  const onHolds = sum(lines.filter((line) => line.hold).map((line) => line.length));
  const powers = gpus.map((gpu) => gpu.watts).filter((power) => power !== null);
  const partial = powers.length && powers.length < gpus.length;
  return [
    Object.entries(LABELS).map(([word, label]) => {
      const count = gpus.filter((gpu) => gpu.word === word).length;
      return (count > 0 || !RARE.includes(word)) && tile(label, count, ` of ${gpus.length}`, toneOf(word));
    }),
    tile("Waiting", lines.find((line) => !line.hold)?.length ?? 0, onHolds > 0 && ` + ${plural(onHolds, "job")} on holds`),
    tile(partial ? "Power, at least" : "Power", watts(powers.length ? sum(powers) : null)),
  ];
}

export function gpuRow(gpu, machine, me) {
  const rows = machine.rows.filter((row) => row.uuid === gpu.uuid);
  const needsReason = !gpu.error && gpu.word !== "free" && (gpu.word === "kept" || !rows.length);
  return el(
    "article.gpu",
    { "aria-label": `GPU ${gpu.index}` },
    el("h3", {}, `${gpu.index}`),
    el(
      "div",
      {},
      el(`p.state${toneOf(gpu.word)}`, {}, LABELS[gpu.word]),
      el("p.model.faint", {}, words(gpu.name.replace(/^(NVIDIA|AMD) /, ""))),
    ),
    el(
      "div.who",
      {},
      gpu.error ? el("p.error", {}, words(gpu.error)) : memory(gpu, rows),
      needsReason && el("p.reason", {}, words(gpu.reason)),
      rowList(rows, machine, me),
    ),
    load(gpu),
    el("p.power.figure", {}, watts(gpu.watts)),
  );
}

/** A program with a controller in it is both a hold and work. */
const beyondReservation = (process) => Math.max(0, process.used_bytes - process.held_bytes);

function memory(gpu, rows) {
  const total = gpu.total_bytes;
  const taken = total === null || gpu.free_bytes === null ? null : Math.max(0, total - gpu.free_bytes);
  const { true: working = [], false: contexts = [] } = Object.groupBy(gpu.processes ?? [], (each) => each.is_work);
  const parts = [
    ...rows.filter((row) => row.kind !== "process").map((row) => [row, "hatched", row.memory_bytes]),
    ...[...Map.groupBy(working, (each) => each.uid).values()].map((own) => [
      own[0],
      "solid",
      sum(own.map(beyondReservation)),
    ]),
  ].filter(([, , bytes]) => bytes && total);
  const unexplained = taken - sum(parts.map(([, , bytes]) => bytes)) - sum(contexts.map(beyondReservation));
  if (taken !== null && unexplained > SMALLEST_SHOWN * total) parts.push([{ uid: null }, "solid", unexplained]);
  const part = ([{ uid, user }, fill, bytes]) =>
    el(
      `div.${fill}${colourOf(uid)}`,
      { style: `width: ${(100 * bytes) / total}%` },
      words(`${user ?? "others"} ${size(bytes)}`),
    );
  return el(
    "div.memory",
    {},
    el(taken === null ? "div.bar.unknown" : "div.bar", {}, parts.map(part)),
    el("span.faint", {}, `${gibibytes(taken)} / ${gibibytes(total)} GiB`),
  );
}

function load(gpu) {
  const real = gpu.real_utilization;
  const reserved = gpu.claims.length > 0 && real !== null;
  const batches = reserved ? Math.max(0, Math.round(gpu.utilization - real)) : 0;
  return el(
    "div.load",
    {},
    el("p", {}, el("span.figure", {}, percent(real)), el("span.faint", {}, " real work")),
    real !== null &&
      el(
        "div.meter",
        {},
        el("div.solid", { style: `width: ${real}%` }),
        el("div.hatched.owner-none", { style: `width: ${batches}%` }),
      ),
    batches > 0 && el("p.faint", {}, `+${batches}% keep-gpu`),
  );
}

// The snapshot's rows: a line for each hold, job or process.

const COLOURS = 8;
const MOST_PROCESSES = 3; // of one GPU; the others are in a group that opens
const TONES = {
  free: ["free"],
  kept: ["kept", "allocating"],
  idle: ["held", "held, idle", "asleep"],
  used: ["in use", "running", "lent"],
};

/** A word's class. One that is not known to be well shows as trouble. */
const toneOf = (word) => `.state-${Object.keys(TONES).find((tone) => TONES[tone].includes(word)) ?? "bad"}`;

/** By uid, so that every viewer sees a user in the same colour. */
const colourOf = (uid) => `.owner-${uid === null ? "none" : uid % COLOURS}`;

const userName = (user) => words(user ?? "unknown user", ".user");

/** For the rows of one GPU. */
function rowList(rows, machine, me) {
  const folded = rows.filter((row) => row.kind === "process").slice(MOST_PROCESSES);
  const lines = (some) => el("ul", {}, some.map((row) => line(row, machine, me)));
  return [
    lines(rows.filter((row) => !folded.includes(row))),
    folded.length > 0 && group("more", `${folded.length} more`, lines(folded)),
  ];
}

function line(row, machine, me) {
  const isProcess = row.kind === "process";
  const since = row.word === "held, idle" ? row.idle_since : row.asleep_since;
  const seconds = since ? secondsBetween(since, machine.taken_at) : 0;
  return el(
    `li${colourOf(row.uid)}`,
    { "data-key": `${row.uid} ${row.key ?? row.pid}` },
    el(
      "div.occupant",
      {},
      !row.borrows_from && el(isProcess ? "i.key.solid" : "i.key.hatched"),
      userName(row.user),
      words(row.name ?? "?", ".name"),
      el(`span.word${toneOf(row.word)}`, {}, words(row.word), seconds >= 60 && ` for ${duration(seconds)}`),
      (isProcess || row.memory_bytes > 0) && el("span.faint", {}, size(row.memory_bytes)),
      isProcess ? el("span.faint", {}, `pid ${row.pid}`) : el("span.end", {}, end(row, machine)),
      row.need_bytes && el("span.faint", {}, `needs ${size(row.need_bytes)}`),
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
    jobs: left ? `ends after its jobs, or in ${left}` : "ends after its jobs",
    "no end": "no end",
  };
  return texts[row.ends_by] ?? "end unknown";
}

const ownWords = (note, command) => [
  note && el("q.faint", {}, words(note)),
  command && el("code.faint", {}, words(command)),
];

function controls({ name, key }, isJob) {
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

// The machine's queue, and then each hold's jobs as a group that opens.

export function queue(machine, me) {
  const waiters = (line) => [
    line.reason && el("p.reason", {}, words(line.reason)),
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
    el("span.place", {}, `${who.place}`),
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
