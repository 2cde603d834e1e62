// Keep the page in step with the server.

import { enableDialogs, refreshDialog } from "./dialogs.js";
import { el, refocus, say, update } from "./dom.js";
import { gpuRow, summary } from "./gpus.js";
import { timeline, usage } from "./history.js";
import { checkRequests } from "./notices.js";
import { queue } from "./queue.js";
import { elsewhere } from "./rows.js";
import { ask, follow, get, takeToken } from "./server.js";

const HISTORY_MS = 60_000;
const YOUNG_HISTORY_MS = 3000; // while the ledger has next to nothing
const THEMES = ["auto", "light", "dark"];

const byId = (id) => document.getElementById(id);
const chosen = (name) => document.querySelector(`input[name=${name}]:checked`).value;

let machine = null;
let me = null; // who the token acts as
let identified = false; // the server has said whether the token is good
let connected = false;
let historyDue = 0;

function showMachine() {
  const focused = document.activeElement;
  document.title = `${machine.host} · keep-gpu`;
  update(byId("host"), machine.host);
  byId("simulated").hidden = !machine.gpus.some((gpu) => gpu.simulated);
  say(byId("ledger-error"), machine.ledger_error && `The ledger cannot be written: ${machine.ledger_error}.`);
  update(byId("summary"), summary(machine));
  update(byId("gpus"), machine.gpus.map((gpu) => gpuRow(gpu, machine, me)));
  update(byId("queue"), queue(machine, me));
  const others = elsewhere(machine, me);
  update(byId("elsewhere"), others);
  byId("elsewhere-panel").hidden = !others;
  refocus(focused);
  refreshDialog();
}

async function showAnswer(id, question, render) {
  const asked = question();
  const content = await get(asked).then(render, (error) => el("p.error", {}, error.message));
  if (asked === question()) update(byId(id), content);
}

function showHistory() {
  historyDue = performance.now() + HISTORY_MS;
  showAnswer("timeline", () => `timeline?span=${chosen("span")}`, (past) => timeline(past, machine.gpus));
  showAnswer("usage", () => `usage?since=${chosen("since")}&by=${chosen("by")}`, (report) => {
    if (report.observed_seconds < 5) historyDue = performance.now() + YOUNG_HISTORY_MS;
    return usage(report);
  });
}

/** A server that has been started again has a new token. */
async function identify() {
  identified = true;
  if (!takeToken()) return;
  try {
    me = await ask("me");
  } catch (error) {
    identified = error.status === 403;
    if (!identified) return; // the next snapshot asks again
    me = null;
  }
  byId("hold").hidden = !me;
  const expired = "Read-only: the token has expired. Open the address that keep-gpu serve printed last.";
  update(byId("identity"), me ? `Acting as ${me.user}.` : expired);
  if (machine) showMachine();
}

function setConnected(value) {
  connected = value;
  document.body.classList.toggle("lost", !connected);
  update(byId("connection"), connected ? "Live" : "Offline");
  if (connected) say(byId("lost"), null);
  else if (!machine) explainSilence();
  else {
    const age = `This is how things stood at ${new Date(machine.taken_at).toLocaleString()}.`;
    say(byId("lost"), `Lost the server, and trying again. ${age}`);
  }
}

/** A stream does not tell why it failed, but a plain request does. */
async function explainSilence() {
  const blocked = "The server answers, but its stream does not arrive. A proxy must pass api/events on unbuffered.";
  const why = await get("snapshot").then(() => blocked, (error) => error.message);
  if (!machine) say(byId("lost"), `This page cannot start, and is trying again. ${why}`);
}

function onSnapshot(snapshot) {
  // A server whose sampling is stuck greets each new stream with the same snapshot.
  if (!connected && snapshot.taken_at === machine?.taken_at) return;
  machine = snapshot;
  if (!connected) {
    setConnected(true);
    identified = false;
    historyDue = 0;
  }
  if (!identified) identify();
  if (me) checkRequests(machine);
  showMachine();
  if (performance.now() >= historyDue) showHistory();
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  update(byId("theme"), `Theme: ${theme}`);
  byId("theme").onclick = () => {
    const next = THEMES[(THEMES.indexOf(theme) + 1) % THEMES.length];
    localStorage.setItem("theme", next);
    setTheme(next);
  };
}

takeToken();
setTheme(localStorage.getItem("theme") ?? "auto");
enableDialogs(() => machine);
window.addEventListener("hashchange", identify);
byId("side").addEventListener("change", () => machine && showHistory());
follow(onSnapshot, () => setConnected(false));
