// The totals, and a row for each GPU.

import { el, words } from "./dom.js";
import { gibibytes, percent, size, sum, watts } from "./format.js";
import { holdDetails, holdRows, userName, waiters } from "./holds.js";

const STATES = { free: "Free", used: "In use", idle: "Held idle", unknown: "Unknown" };
const COLOURS = 6;
const SMALLEST_SHOWN = 0.01; // of a GPU's memory; idle cards have a little that is nobody's

const users = []; // in the order first seen, so that each keeps a colour

function colourOf(user) {
  if (user === null) return "owner-none";
  if (!users.includes(user)) users.push(user);
  return `owner-${users.indexOf(user) % COLOURS}`;
}

export function summary(machine) {
  const tile = (label, value, after, classes = "") =>
    el("div", {}, el("dt", {}, label), el(`dd${classes}`, {}, `${value}`, el("small", {}, after)));
  const count = (state) => machine.gpus.filter((gpu) => gpu.activity === state).length;
  const powers = machine.gpus.map((gpu) => gpu.watts).filter((power) => power !== null);
  const partial = powers.length && powers.length < machine.gpus.length;
  return [
    ["free", "used", "idle"].map((state) =>
      tile(STATES[state], count(state), ` of ${machine.gpus.length}`, `.state-${state}`),
    ),
    tile("Waiting", waiters(machine).length),
    tile(partial ? "Power, at least" : "Power", watts(powers.length ? sum(powers) : null)),
  ];
}

export function gpuRow(gpu, machine, me) {
  const occupants = [...holders(gpu, machine, me), ...workers(gpu)];
  const unseen = gpu.activity === "used" && !occupants.some((each) => each.fill === "solid");
  return el(
    "article.gpu",
    { "aria-label": `GPU ${gpu.index}` },
    el("h3", {}, `${gpu.index}`),
    el(
      "div",
      {},
      el(`p.state.state-${gpu.activity}`, {}, STATES[gpu.activity]),
      el("p.model.faint", { title: `${gpu.name}, ${gpu.uuid}` }, words(gpu.name.replace(/^(NVIDIA|AMD) /, ""))),
    ),
    el(
      "div.who",
      {},
      gpu.error ? el("p.error", {}, words(gpu.error)) : memory(gpu, occupants),
      el("ul", {}, occupants.map(occupantLine)),
      unseen && el("p.faint", {}, "Used by processes that cannot be seen"),
    ),
    load(gpu),
    el("p.power.figure", {}, watts(gpu.watts)),
  );
}

function holders(gpu, machine, me) {
  return holdRows(machine.rows.filter((row) => row.uuid === gpu.uuid)).map((row) => {
    const details = [
      words(row.name),
      row.memory_bytes !== 0 && el("span.faint", {}, size(row.memory_bytes)),
      row.word === "held, idle" && gpu.activity === "used" && el("span.state-idle", {}, "idle"),
      row.word === "failed" && el("span.error", {}, row.word),
      holdDetails(row, machine, me),
    ];
    return { user: row.user, fill: "hatched", bytes: row.memory_bytes, details };
  });
}

/** One entry for all of a user's processes of the same name. */
function workers(gpu) {
  const working = (gpu.processes ?? []).filter((process) => process.is_work);
  const groups = Map.groupBy(working, (process) => `${process.uid}/${process.name}`);
  return [...groups.values()].map((group) => {
    const [{ user, name, pid }] = group;
    const sizes = group.map(beyondReservation);
    const bytes = sizes.includes(null) ? null : sum(sizes);
    const details = [
      name && words(name),
      el("span.faint", {}, size(bytes)),
      el("span.faint", {}, group.length > 1 ? `${group.length} processes` : `pid ${pid}`),
    ];
    return { user, fill: "solid", bytes, details };
  });
}

/** A program with a controller in it is both a hold and work. */
const beyondReservation = (process) =>
  process.used_bytes === null ? null : Math.max(0, process.used_bytes - process.held_bytes);

function occupantLine({ user, fill, details }) {
  return el(`li.occupant.${colourOf(user)}`, {}, el(`i.key.${fill}`), userName(user), details);
}

function memory(gpu, occupants) {
  const total = gpu.total_bytes;
  const taken = total === null || gpu.free_bytes === null ? null : Math.max(0, total - gpu.free_bytes);
  const parts = occupants.filter((each) => each.bytes && total);
  const contexts = (gpu.processes ?? []).filter((process) => !process.is_work);
  const explained =
    sum(parts.map((each) => each.bytes)) + sum(contexts.map((each) => beyondReservation(each) ?? 0));
  if (taken !== null && taken - explained > SMALLEST_SHOWN * total) {
    parts.push({ user: null, fill: "solid", bytes: taken - explained });
  }
  const part = ({ user, fill, bytes }) =>
    el(
      `div.${fill}.${colourOf(user)}`,
      { style: `width: ${(100 * bytes) / total}%`, title: `${user ?? "others"}: ${size(bytes)}` },
      words(user ?? "others"),
    );
  return el(
    "div.memory",
    {},
    el(taken === null ? "div.bar.unknown" : "div.bar", { "aria-hidden": true }, parts.map(part)),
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
