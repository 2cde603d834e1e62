// The totals, and a row for each GPU.

import { el, words } from "./dom.js";
import { gibibytes, percent, plural, size, sum, watts } from "./format.js";
import { colourOf, rowList, toneOf } from "./rows.js";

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
    tile("Waiting", lines.find((line) => !line.hold)?.requests ?? 0, onHolds > 0 && ` + ${plural(onHolds, "job")} on holds`),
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
