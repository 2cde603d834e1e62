// Start, extend and stop one's own holds.

import { update } from "./dom.js";
import { act } from "./server.js";

const TOAST_MS = 6000;

// Each takes the form's fields and the hold's name, and gives the sentence to show.
const ACTIONS = {
  async start(fields) {
    const count = fields.count ?? (fields.gpus ? null : "1"); // never the whole machine by accident
    return (await act("holds", { ...fields, count, wait: "wait" in fields })).summary;
  },
  async extend(fields, name) {
    await act(`holds/${encodeURIComponent(name)}/extend`, fields);
    return `Extended ${name} by ${fields.by}.`;
  },
  async stop(fields, name) {
    const { result } = await act(`holds/${encodeURIComponent(name)}/stop`, {});
    return result === "draining" ? `${name} is lent to a job, and ends when that does.` : `Stopped ${name}.`;
  },
};

let toastTimer;

function toast(text) {
  const element = document.getElementById("toast");
  update(element, text);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => update(element), TOAST_MS);
}

function open(action, name = "") {
  const dialog = document.getElementById(`${action}-dialog`);
  const [problem, confirm] = [dialog.querySelector(".problem"), dialog.querySelector(".primary")];
  dialog.querySelector(".target")?.replaceChildren(name);
  dialog.querySelector(".cancel").onclick = () => dialog.close();
  dialog.onsubmit = async (event) => {
    event.preventDefault();
    const given = [...new FormData(event.target)].filter(([, value]) => value.trim());
    confirm.disabled = true;
    try {
      toast(await ACTIONS[action](Object.fromEntries(given), name));
      dialog.close();
    } catch (error) {
      update(problem, error.message);
      if (!dialog.open) toast(error.message);
    } finally {
      confirm.disabled = false;
    }
  };
  update(problem);
  dialog.showModal();
}

export function enableDialogs() {
  document.addEventListener("click", (event) => {
    const button = event.target.closest("[data-action]");
    if (button) open(button.dataset.action, button.dataset.hold);
  });
}
