// Keep the page in step with the server.

import { checkRequests, enableDialogs, refreshDialog } from "./actions.js";
import { byId, refocus, say, update } from "./dom.js";
import { moment } from "./format.js";
import { enableHistory, refreshHistory } from "./history.js";
import { elsewhere, gpuRow, queue, summary } from "./machine.js";
import { ask, follow, get, takeToken } from "./server.js";

const THEMES = ["auto", "light", "dark"];

let machine = null;
let me = null; // who the token acts as
let identified = false; // the server has said whether the token is good
let connected = false;
let commands = {}; // of our own jobs, by key. The stream is public, so it has no arguments

const ownJobs = () =>
  [...machine.rows.flatMap((row) => [row, ...row.jobs]), ...machine.lines.flatMap((line) => line.waiters)].filter(
    (each) => each.uid === me?.uid && (each.is_job || each.kind === "job"),
  );

async function learnCommands() {
  if (ownJobs().every((job) => job.key in commands)) return;
  commands = await ask("commands").catch(() => commands);
  showMachine();
}

function showMachine() {
  const focused = document.activeElement;
  for (const job of ownJobs()) job.command = commands[job.key] ?? job.command;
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
    const age = `This is how things stood at ${moment(machine.taken_at, { second: "2-digit" })}.`;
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
  refreshHistory(machine.gpus, !connected);
  if (!connected) {
    setConnected(true);
    identified = false;
  }
  if (!identified) identify();
  if (me) checkRequests(machine);
  learnCommands();
  showMachine();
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
enableHistory();
window.addEventListener("hashchange", identify);
follow(onSnapshot, () => setConnected(false));
