// Talk to the server: its stream of snapshots, its JSON, and the token.

const SILENCE_MS = 6000; // four snapshots
const RETRY_MS = 2000;
const ANSWER_MS = 60_000;

const unanswered = new Map(); // each such action's id, by what it asks

/** Move a token out of the address, where the history and onlookers would see it. */
export function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    sessionStorage.setItem("token", token);
    history.replaceState(null, "", location.pathname + location.search);
  }
  return sessionStorage.getItem("token");
}

export const get = (path) => call(path, {});

/** With the token. */
export const ask = (path, options) => call(path, { headers: { Authorization: `Bearer ${takeToken()}` }, ...options });

/** An action keeps its id until an answer comes, so the server applies it once however often it is sent. */
export async function act(path, key, fields) {
  const body = JSON.stringify(fields);
  const action = `${path} ${key} ${body}`;
  const id = unanswered.get(action) ?? crypto.getRandomValues(new Uint32Array(3)).join("-");
  unanswered.delete(action);
  try {
    return await ask(`${path}?${new URLSearchParams({ key, id })}`, { method: "POST", body });
  } catch (error) {
    if (!error.status) unanswered.set(action, id);
    throw error;
  }
}

/** An error has a `status`, and the reply's other keys, only if the server itself has refused. */
async function call(path, options) {
  const response = await fetch(`api/${path}`, { signal: AbortSignal.timeout(ANSWER_MS), ...options }).catch(() => {
    throw new Error("The server does not answer.");
  });
  const reply = await response.json().catch(() => {
    throw new Error(response.ok ? "The server's answer was cut short." : `${response.url} gives ${response.status}.`);
  });
  if (!response.ok) throw Object.assign(new Error(reply.error), reply, { status: response.status });
  return reply;
}

/** Call `onSnapshot` for each one, and `onLost` whenever the stream breaks or falls silent. */
export function follow(onSnapshot, onLost) {
  let source, timer;

  function after(delay, action) {
    clearTimeout(timer);
    timer = setTimeout(action, delay);
  }

  function lose() {
    source.close();
    onLost();
    after(RETRY_MS, connect);
  }

  function connect() {
    source?.close();
    clearTimeout(timer);
    // A browser allows a server six connections, so tabs that nobody sees give theirs up.
    if (document.hidden) return;
    source = new EventSource("api/events/brief");
    source.onerror = lose;
    source.onmessage = (event) => {
      after(SILENCE_MS, lose);
      onSnapshot(JSON.parse(event.data));
    };
    after(SILENCE_MS, lose);
  }

  document.addEventListener("visibilitychange", connect);
  connect();
}
