// Talk to the server: its stream of snapshots, its JSON, and the token.

const SILENCE_MS = 6000; // four snapshots
const RETRY_MS = 2000;
const ANSWER_MS = 60_000;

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

/** `which` has the hold's `key`, and an `id` by which the server applies it once however often it is sent. */
export const act = (path, which, fields) =>
  ask(`${path}?${new URLSearchParams(which)}`, { method: "POST", body: JSON.stringify(fields) });

/** An error has a `status`, and the reply's other keys, only if the server itself has refused. */
async function call(path, options) {
  const response = await fetch(`api/${path}`, { signal: AbortSignal.timeout(ANSWER_MS), ...options }).catch(() => {
    throw new Error("The server does not answer.");
  });
  const reply = await response.json().catch(() => {
    throw new Error(response.ok ? "The server's answer was cut short." : `The server gives error ${response.status}.`);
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
