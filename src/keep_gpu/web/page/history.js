// Ask the ledger about one period, for the summary, the timeline and the table alike.

import { byId, el, update, words } from "./dom.js";
import { get } from "./server.js";
import { timeline } from "./timeline.js";
import { total, usage } from "./usage.js";

const REFRESH_MS = 60_000;
const RETRY_MS = 3000; // after no answer, and while the ledger has nothing

let gpus = [];
let due = 0;
let asking = 0; // counts the questions, so that a late answer does not replace a later one's

const chosen = (name) => document.querySelector(`input[name=${name}]:checked`).value;
const dayAfter = (day) => new Date(Date.parse(day) + 86_400_000).toJSON()?.slice(0, 10);

export function enableHistory() {
  byId("history").addEventListener("change", show);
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
