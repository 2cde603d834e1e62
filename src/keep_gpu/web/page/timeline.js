// What each GPU was doing over a period.

import { el } from "./dom.js";
import { duration, percent, secondsBetween, sum } from "./format.js";

const HOUR = 3600;
const MOST_TICKS = 5;

export function timeline(past, gpus) {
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
