// A usage report: its period and summary, and its table.

import { el, group, words } from "./dom.js";
import { duration, energy, hours, moment, percent, plural } from "./format.js";

const MOST_ROWS = 20;
const PART_LOAD = "The rest was in use, below full load. ";
const RANKED = ["idle_seconds", "asleep_seconds"];
const RARE = ["waited_on_hold_seconds", "unknown_seconds"]; // these have a column only if a row has any

const COLUMNS = [
  ["Held", "held_seconds", hours, "under a claim"],
  ["Idle", "idle_seconds", hours, "held, with none of the owner's work there. By GPU or day, with nobody's"],
  ["Asleep", "asleep_seconds", hours, "used, by processes that had run nothing for five minutes"],
  ["Used", "used_seconds", hours, "with a process on the GPU"],
  ["Busy", "busy_seconds", hours, "used, weighted by utilization"],
  ["Waited", "waited_seconds", hours, "in the machine's queue"],
  ["On own hold", "waited_on_hold_seconds", hours, "with jobs waiting on their owner's own hold"],
  ["Energy", "energy_joules", energy, "drawn by the GPUs meanwhile"],
  ["Unknown", "unknown_seconds", hours, "use could not be told"],
];

export function total(report) {
  const { since, until, estimated, observed_seconds, unobserved_seconds } = report;
  const caveats = [
    estimated && "These are estimates: after 35 days the ledger keeps only whole days of UTC.",
    observed_seconds > 0 &&
      unobserved_seconds > 120 &&
      `${duration(observed_seconds)} observed; ${duration(unobserved_seconds)} unknown.`,
  ];
  return [
    el("p", {}, el("b", {}, `${moment(since)} to ${moment(until, { timeZoneName: "short" })}`)),
    observed_seconds > 0 && el("p", {}, shares(report.total), " ", waits(report.total)),
    el("p.reason", {}, caveats.filter(Boolean).join(" ")),
  ];
}

function shares(all) {
  const share = (state) => `${percent(all[`${state}_share`] && 100 * all[`${state}_share`])} ${state}`;
  const { all_taken_seconds: taken, unknown_load_seconds: unknown } = all;
  return (
    `Of ${hours(all.capacity_seconds)} of GPU time: ${["busy", "idle", "asleep", "free"].map(share).join(", ")}. ` +
    (unknown ? `${hours(unknown)} was in use at a load that is unknown. ` : "") +
    (all.busy_share !== null && all.used_seconds > all.busy_seconds + all.asleep_seconds + unknown ? PART_LOAD : "") +
    (taken === 0 ? "A GPU was always free." : `Every GPU was taken for ${hours(taken)}.`)
  );
}

function waits({ waits: count, median_wait_seconds: median, longest_wait_seconds: longest }) {
  if (!count) return count === 0 ? "Nobody waited." : "The waits are unknown.";
  return `${plural(count, "wait")}: median ${duration(median)}, longest ${duration(longest)}.`;
}

export function usage(report) {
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
