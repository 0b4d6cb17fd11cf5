// Calls to the router. Paths are relative, so the page also works behind a proxy that adds a prefix.

const POLL_MS = 1000;
const PATIENCE_MS = 8000;

let key = sessionStorage.getItem("key") ?? "";

/** `body` is a form, or else goes as JSON. An error has the reply's `status`, unless there was no reply. */
async function call(path, { body, ...options } = {}) {
  // A header holds bytes, and the router compares the key's UTF-8.
  const headers = key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
  if (body && !(body instanceof FormData)) [body, headers["Content-Type"]] = [JSON.stringify(body), "application/json"];
  const reply = await fetch(path, { method: body ? "POST" : "GET", ...options, body, headers, cache: "no-store" });
  if (reply.ok) return reply;
  const message = (await reply.json().catch(() => null))?.error?.message;
  throw Object.assign(new Error(message ?? `The router, or a proxy before it, answered with status ${reply.status}. Try again.`), { status: reply.status });
}

const statusSince = async (slot) => (await call(`status?since=${slot}`, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();

/** Browsers report a lost connection as a TypeError, each in words of its own. */
const explain = (error) => (error instanceof TypeError ? "The connection to the router failed. Try again once it is back." : error.message);

async function* eventsOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
