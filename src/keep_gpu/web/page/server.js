// Talk to the server: its stream of snapshots, its JSON, and the token.

const SILENCE_MS = 6000; // four snapshots
const RETRY_MS = 2000;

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

/** With the token. Without a body it only asks. */
export function act(path, body) {
  const headers = { Authorization: `Bearer ${takeToken()}`, "Content-Type": "application/json" };
  return call(path, body ? { method: "POST", headers, body: JSON.stringify(body) } : { headers });
}

async function call(path, options) {
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Error("The server does not answer.");
  });
  const reply = await response.json().catch(() => ({ error: `${response.url} gives ${response.status}.` }));
  if (!response.ok) throw new Error(reply.error);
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
    source = new EventSource("api/events");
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
