// What the ledger says: the timeline and the usage table.

import { el, words } from "./dom.js";
import { duration, energy, hours, percent, sum } from "./format.js";

const MOST_ROWS = 20;
const HOUR = 3600 * 1000;

const COLUMNS = [
  ["Held", "held_seconds", hours, "Under a claim"],
  ["Idle", "idle_seconds", hours, "Held, with none of the owner's work on the GPU"],
  ["Used", "used_seconds", hours, "With a process on the GPU"],
  ["Busy", "busy_seconds", hours, "Used, weighted by utilization"],
  ["Waited", "waited_seconds", hours, "In the queue"],
  ["Energy", "energy_joules", energy, "Drawn by the GPUs meanwhile"],
];
const UNKNOWN_COLUMN = ["Unknown", "unknown_seconds", hours, "Use could not be told"];

export function timeline(history, gpus) {
  return [
    gpus.map((gpu) => lane(gpu, history)),
    el("div.lane", { "aria-hidden": true }, el("span"), el("div.axis", {}, ticks(history))),
  ];
}

function lane(gpu, history) {
  const track = history.gpus[gpu.uuid] ?? { used_seconds: [], idle_seconds: [], free_seconds: [] };
  const series = [track.used_seconds, track.idle_seconds, track.free_seconds];
  const [used, idle, free] = series.map(sum);
  const known = used + idle + free;
  const unknown = history.slices * history.slice_seconds - known;
  const text =
    `GPU ${gpu.index}: in use ${duration(used)}, held idle ${duration(idle)}, ` +
    `free ${duration(free)}, unknown ${duration(unknown)}`;
  return el(
    "div.lane",
    {},
    el("b", {}, `${gpu.index}`),
    el(
      "div.track",
      { role: "img", "aria-label": text, title: text },
      known > 0 && [
        layer("free", series, history),
        layer("idle", series.slice(0, 2), history),
        layer("used", series.slice(0, 1), history),
      ],
    ),
    el("span.faint", {}, `${percent(known ? (100 * used) / known : null)} in use`),
  );
}

/** A skyline of the sum of these series. Each layer covers the foot of the one before. */
function layer(state, series, { slices, slice_seconds }) {
  const points = series[0].flatMap((_, place) => {
    const share = sum(series.map((seconds) => seconds[place])) / slice_seconds;
    const top = Math.max(0, Math.round(100 - 100 * share));
    return [place, place + 1].map((edge) => `${((100 * edge) / slices).toFixed(2)}% ${top}%`);
  });
  return el(`div.layer.${state}`, { style: `clip-path: polygon(0 100%, ${points}, 100% 100%)` });
}

/** Every sixth hour of a day, or the noon of each day of a week, in the viewer's time. */
function ticks({ start, slices, slice_seconds }) {
  const [from, length] = [Date.parse(start), slices * slice_seconds * 1000];
  const isWeek = length > 24 * HOUR;
  const format = isWeek ? { weekday: "short" } : { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  const labels = [];
  for (let time = new Date(from).setMinutes(60, 0, 0); time < from + length; time += HOUR) {
    const date = new Date(time);
    if (isWeek ? date.getHours() === 12 : date.getHours() % 6 === 0) {
      const style = `left: ${(100 * (time - from)) / length}%`;
      labels.push(el("span", { style }, date.toLocaleString("en", format)));
    }
  }
  return labels;
}

export function usage(report) {
  const rows = report.usage.slice(0, MOST_ROWS);
  const columns = rows.some((row) => row.unknown_seconds) ? [...COLUMNS, UNKNOWN_COLUMN] : COLUMNS;
  const heading = ([label, , , title]) => el("th", { scope: "col", title }, label);
  const cell = (row, [, key, format]) => el(key === "idle_seconds" ? "td.ranked" : "td", {}, format(row[key]));
  const line = (row) =>
    el("tr", {}, el("th", { scope: "row" }, nameOf(row, report.by)), columns.map((each) => cell(row, each)));
  const first = el("th", { scope: "col" }, { user: "User", gpu: "GPU", hold: "Hold" }[report.by]);
  const table = el(
    "table",
    {},
    el("thead", {}, el("tr", {}, first, columns.map(heading))),
    el("tbody", {}, rows.map(line)),
  );
  return [
    rows.length > 0 && el("div.scroller", { tabindex: 0, role: "group", "aria-label": "Usage" }, table),
    el("p.faint", {}, coverage(report)),
  ];
}

function nameOf(row, by) {
  if (by === "gpu") return `${row.gpu}`;
  const user = row.user ?? "unknown user";
  return by === "user" ? words(user) : [words(row.hold ?? "no hold"), " ", words(user, ".faint")];
}

function coverage({ usage, observed_seconds, unobserved_seconds }) {
  const sentences = [usage.length ? "GPU time, the most idle first." : "Nothing is recorded yet."];
  if (usage.length > MOST_ROWS) sentences.push(`keep-gpu usage lists all ${usage.length} rows.`);
  if (unobserved_seconds > 120) {
    sentences.push(`${duration(observed_seconds)} observed; ${duration(unobserved_seconds)} unknown.`);
  }
  return sentences.join(" ");
}
