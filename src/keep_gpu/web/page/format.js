// Figures as people read them. Unknown is null, and never shows as 0.

const UNKNOWN = "?";
const GIB = 2 ** 30;

const orUnknown = (format) => (value) => (value === null ? UNKNOWN : format(value));
const decimal = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });

export const gibibytes = orUnknown((bytes) => decimal(bytes / GIB));
export const percent = orUnknown((share) => `${Math.round(share)}%`);
export const watts = (power) => `${power === null ? UNKNOWN : Math.round(power)} W`;

export function size(bytes) {
  if (bytes === null) return `${UNKNOWN} GiB`;
  return bytes < GIB ? `${Math.round(bytes / 2 ** 20)} MiB` : `${gibibytes(bytes)} GiB`;
}

export const energy = orUnknown((joules) => {
  const wattHours = joules / 3600;
  return wattHours < 1000 ? `${decimal(wattHours)} Wh` : `${decimal(wattHours / 1000)} kWh`;
});

/** GPU time, which is counted in hours however long it is. */
export const hours = orUnknown((seconds) => {
  if (seconds < 60) return `${Math.round(seconds)} s`;
  return seconds < 3600 ? `${Math.round(seconds / 60)} min` : `${decimal(seconds / 3600)} h`;
});

export function duration(seconds) {
  if (seconds < 60) return `${Math.max(0, Math.round(seconds))} s`;
  const minutes = Math.round(seconds / 60);
  const parts = [
    [Math.floor(minutes / 1440), "d"],
    [Math.floor(minutes / 60) % 24, "h"],
    [minutes % 60, "min"],
  ];
  const first = parts.findIndex(([count]) => count);
  return parts.slice(first, first + 2).filter(([count]) => count).flat().join(" ");
}

export const secondsBetween = (from, to) => (Date.parse(to) - Date.parse(from)) / 1000;

export function moment(time, more = {}) {
  const date = new Date(time);
  const year = date.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  const parts = { weekday: "short", day: "numeric", month: "short", year, hour: "2-digit", minute: "2-digit" };
  return date.toLocaleString("en-GB", { ...parts, ...more });
}

export const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export const list = (items) => new Intl.ListFormat("en-GB").format(items);

export const sum = (values) => values.reduce((total, value) => total + value, 0);
