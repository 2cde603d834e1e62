// The ledger's part of the page.

import { byId, el, group, update, words } from "./dom.js";
import { duration, energy, hours, moment, percent, plural, secondsBetween, sum } from "./format.js";
import { get } from "./server.js";

// Ask the ledger about one period, for the summary, the timeline and the table alike.

const REFRESH_MS = 60_000;
const RETRY_MS = 3000; // after no answer, and while the ledger has nothing

let gpus = [];
let due = 0;
let asking = 0; // counts the questions, so that a late answer does not replace a later one's

const chosen = (name) => document.querySelector(`input[name=${name}]:checked`).value;
const dayAfter = (day) => new Date(Date.parse(day) + 86_400_000).toJSON()?.slice(0, 10);

export function enableHistory() {
  const inputs = [...byId("history").querySelectorAll("input")];
  const kept = JSON.parse(sessionStorage.getItem("history")); // over a reload
  kept?.forEach((state, place) => Object.assign(inputs[place], state));
  byId("history").addEventListener("change", () => {
    sessionStorage.setItem("history", JSON.stringify(inputs.map(({ value, checked }) => ({ value, checked }))));
    show();
  });
}

export function refreshHistory(listed, atOnce) {
  gpus = listed;
  if (atOnce || performance.now() >= due) show();
}

async function show() {
  byId("dates").hidden = Boolean(chosen("period"));
  const [first, last] = [byId("since").value, byId("until").value];
  const dates = { since: first, until: last ? `${dayAfter(last)}T00:00` : "now" };
  const period = chosen("period") || new URLSearchParams(dates);
  const question = ++asking;
  due = performance.now() + REFRESH_MS;
  let parts, isEarly;
  try {
    const [report, past] = await Promise.all([get(`usage?${period}&by=${chosen("by")}`), get(`timeline?${period}`)]);
    parts = { total: total(report), timeline: timeline(past, gpus), usage: usage(report) };
    isEarly = report.recorded_since === null;
  } catch (error) {
    parts = { total: el("p.error", {}, words(error.message)), timeline: null, usage: null };
    isEarly = !error.status;
  }
  if (question !== asking) return;
  if (isEarly) due = performance.now() + RETRY_MS;
  for (const [id, content] of Object.entries(parts)) update(byId(id), content);
}

// A usage report: its period and summary, and its table.

const MOST_ROWS = 20;
const RANKED = ["idle_seconds", "asleep_seconds"];
const RARE = ["waited_on_hold_seconds", "unknown_seconds"]; // these have a column only if a row has any

const COLUMNS = [
  ["Held", "held_seconds", hours, "under a claim"],
  ["Idle", "idle_seconds", hours, "held, with none of the owner's work there. By GPU or day, with nobody's"],
  ["Asleep", "asleep_seconds", hours, "used, by processes that had run nothing for five minutes"],
  ["Used", "used_seconds", hours, "with a process on the GPU"],
  ["Busy", "busy_seconds", hours, "used, weighted by utilization"],
  ["Waited", "waited_seconds", hours, "in the machine's queue"],
  ["Behind own", "waited_on_hold_seconds", hours, "with jobs waiting on their owner's hold, or only behind their owner's jobs"],
  ["Energy", "energy_joules", energy, "drawn by the GPUs meanwhile"],
  ["Unknown", "unknown_seconds", hours, "use could not be told"],
];

function total(report) {
  const { since, until, estimated, observed_seconds, unobserved_seconds } = report;
  const caveats = [
    estimated && "These are estimates: after 35 days the ledger keeps only whole days of UTC.",
    observed_seconds > 0 &&
      unobserved_seconds > 120 &&
      `${duration(observed_seconds)} observed; ${duration(unobserved_seconds)} unknown.`,
  ];
  return [
    el("p", {}, el("b", {}, `${moment(since)} to ${moment(until, { timeZoneName: "short" })}`)),
    observed_seconds > 0 && el("p", {}, report.summary),
    el("p.reason", {}, caveats.filter(Boolean).join(" ")),
  ];
}

function usage(report) {
  // As in the timeline, a card is idle only with nobody's work on it.
  const rows = report.usage.slice(0, MOST_ROWS).map((row) => ({ ...row, idle_seconds: row.unused_seconds ?? row.idle_seconds }));
  if (!rows.length) return el("p", {}, whyEmpty(report));
  const columns = COLUMNS.filter(([, key]) => !RARE.includes(key) || rows.some((row) => row[key]));
  const cell = (row, [, key, format]) => {
    const roughly = (row.estimated ?? report.estimated) && row[key] ? "~" : "";
    return el(RANKED.includes(key) ? "td.ranked" : "td", {}, roughly + format(row[key]));
  };
  const line = (row) =>
    el("tr", {}, el("th", { scope: "row" }, nameOf(row, report.by)), columns.map((each) => cell(row, each)));
  const titles = [{ user: "User", gpu: "GPU", hold: "Hold", day: "Day" }[report.by], ...columns.map(([label]) => label)];
  const table = el(
    "table",
    {},
    el("thead", {}, el("tr", {}, titles.map((title) => el("th", { scope: "col" }, title)))),
    el("tbody", {}, rows.map(line)),
  );
  const more = report.usage.length - rows.length;
  const meanings = el("ul", {}, columns.map(([label, , , meaning]) => el("li", {}, `${label}: ${meaning}.`)));
  const order = report.by === "day" ? "The latest day comes first." : "The most idle and asleep time comes first.";
  return [
    el("div.scroller", { tabindex: 0, role: "group", "aria-label": "Usage" }, table),
    el("p", {}, order, more > 0 && ` “keep-gpu usage --csv” has ${plural(more, "more row")}.`),
    group("meanings", "What the columns count", meanings),
  ];
}

function nameOf(row, by) {
  if (by === "day") return el("time", {}, row.day);
  if (by === "gpu") return `${row.gpu ?? "?"}`;
  const user = row.user ?? "unknown user";
  return by === "user" ? words(user) : [words(row.hold ?? "no hold"), " ", words(user, ".faint")];
}

function whyEmpty({ recorded_since, observed_seconds }) {
  if (recorded_since === null) return "Nothing is recorded yet.";
  if (observed_seconds > 0) return "Nobody held, used or waited for a GPU in this period.";
  return `This period was not observed. The ledger begins on ${moment(recorded_since)}.`;
}

// What each GPU was doing over a period.

const HOUR = 3600;
const MOST_TICKS = 5;

function timeline(past, gpus) {
  const length = Math.max(1, secondsBetween(past.start, past.until));
  return [
    gpus.map((gpu) => lane(gpu, past, length)),
    el("div.lane", { "aria-hidden": true }, el("span"), el("div.axis", {}, ticks(past.start, length))),
  ];
}

function lane(gpu, past, length) {
  const track = past.gpus[gpu.uuid] ?? { used_seconds: [], idle_seconds: [], free_seconds: [], asleep_seconds: [] };
  const series = [track.used_seconds, track.idle_seconds, track.free_seconds];
  const [used, idle, free] = series.map(sum);
  const known = used + idle + free;
  const awake = track.used_seconds.map((seconds, place) => seconds - track.asleep_seconds[place]);
  const asleep = sum(track.asleep_seconds);
  const text =
    `GPU ${gpu.index}: in use ${duration(used)}${asleep ? `, of which asleep ${duration(asleep)}` : ""}, ` +
    `held idle ${duration(idle)}, free ${duration(free)}, unknown ${duration(length - known)}`;
  const layers = { free: series, idle: series.slice(0, 2), asleep: series.slice(0, 1), used: [awake] };
  return el(
    "div.lane",
    {},
    el("b", {}, `${gpu.index}`),
    el(
      "div.track",
      { role: "img", "aria-label": text },
      known > 0 && Object.entries(layers).map(([state, parts]) => layer(state, parts, past.slice_seconds, length)),
    ),
    el("span.faint", {}, `${percent(known ? (100 * used) / known : null)} in use`),
  );
}

/** A skyline of the sum of these series. Each layer covers the foot of the one before. */
function layer(state, series, sliceSeconds, length) {
  const points = series[0].flatMap((_, place) => {
    const edges = [place, place + 1].map((edge) => Math.min(length, edge * sliceSeconds));
    const share = sum(series.map((seconds) => seconds[place])) / Math.max(1, edges[1] - edges[0]);
    const top = Math.max(0, Math.round(100 - 100 * share));
    return edges.map((edge) => `${((100 * edge) / length).toFixed(2)}% ${top}%`);
  });
  return el(`div.layer.${state}`, { style: `clip-path: polygon(0 100%, ${points}, 100% 100%)` });
}

/** Round hours, or the noons of days, in the viewer's time. */
function ticks(start, length) {
  const from = Date.parse(start);
  const hours = [1, 3, 6].find((each) => length / HOUR / each <= MOST_TICKS);
  const days = Math.ceil(length / (24 * HOUR) / MOST_TICKS);
  const format = hours ? { hour: "2-digit", minute: "2-digit" } : { day: "numeric", month: "short" };
  const date = new Date(from);
  date.setHours(hours ? 0 : 12, 0, 0, 0);
  const labels = [];
  for (; date - from < 1000 * length; date.setHours(date.getHours() + (hours ?? 24 * days))) {
    const style = `left: ${(date - from) / length / 10}%`;
    if (date >= from) labels.push(el("span", { style }, date.toLocaleString("en-GB", format)));
  }
  return labels;
}
