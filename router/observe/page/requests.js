// Recent requests, each as a bar of the parts that it went through.

const ROWS = 80;
const ERRORS = ["overloaded", "no_route", "failed"];

const recovered = (request) => request.parts.some((part) => part.name === "recovery");
const inTrouble = (request) => ERRORS.includes(request.outcome) || recovered(request);

/** The same rows, each as it is now. A busy router may stop listing a request before the page has seen its end. */
function refreshed(rows, listed) {
  const latest = new Map(listed.map((request) => [request.id, request]));
  return rows.map((row) => latest.get(row.id) ?? (row.outcome === "running" ? { ...row, outcome: "unknown" } : row));
}

function drawRequests(requests, { onlyTroubled, opened }) {
  const rows = requests
    .filter((request) => !onlyTroubled || inTrouble(request))
    .sort((one, other) => other.arrived - one.arrived)
    .slice(0, ROWS);
  if (!rows.length) return h("p.empty", onlyTroubled ? "No recent request has failed or needed a recovery." : "No requests yet.");
  // All rows share one scale, capped at three times the median. A longer request is drawn to its own scale.
  const lengths = rows.map((request) => request.seconds).sort((one, other) => one - other);
  const scale = Math.min(lengths.at(-1), 3 * lengths[lengths.length >> 1]) || 1;
  return [
    h("div.heads", h("span", "Arrived"), h("span.wide", "Id"), h("span.row.scale", h("span", "0"), h("span", duration(scale))), h("span.number", rows.some((row) => row.prompt_tokens) && "Tokens"), h("span.number", "Time"), h("span", "Outcome")),
    rows.map((request) => drawRequest(request, Math.max(scale, request.seconds), request.id === opened)),
  ];
}

function drawRequest(request, scale, open) {
  const length = (part) => (part.end ?? request.seconds) - part.start;
  const bar = (part) =>
    h(`i.${part.name}`, {
      style: `left: ${((100 * part.start) / scale).toFixed(2)}%; width: ${((100 * length(part)) / scale).toFixed(2)}%`,
      title: `${part.name}, ${duration(length(part))} ${whereabouts(part)}`,
    });
  const finished = request.outcome === "stop" || request.outcome === "length";
  const outcome = finished && recovered(request) ? "recovered" : request.outcome.replace("_", " ");
  const hue = ERRORS.includes(request.outcome) ? "bad" : recovered(request) ? "warn" : finished ? "good" : "quiet";
  return h(
    "div.request",
    { "data-key": request.id },
    h(
      "button",
      { "data-request": request.id, "aria-expanded": open },
      h("span.quiet", new Date(request.arrived * 1000).toLocaleTimeString("en-GB")),
      h("code.clip.wide", request.request_id),
      h("span.track", request.parts.map(bar)),
      h("span.number.quiet", request.prompt_tokens ? `${amount(request.prompt_tokens)} → ${amount(request.output_tokens)}` : ""),
      h("span.number", duration(request.seconds)),
      h(`span.dot.${hue}`, outcome),
    ),
    open &&
      h(
        "div.details",
        h("p", h("code", request.request_id), h("span.quiet", ` · ${request.tenant} · priority ${request.priority} · ${plural(request.attempts, "attempt")}`, request.prompt_tokens && ` · first token after ${duration(request.first_token_seconds)} · ${request.cached_tokens} of ${request.prompt_tokens} prompt tokens cached`)),
        request.parts.map((part) => h("div.part", h(`span.key.${part.name}`, part.name), h("span.number", duration(length(part))), h("span.quiet", whereabouts(part)))),
      ),
  );
}

function whereabouts(part) {
  if (part.name === "handoff") return `${bytes(part.bytes ?? 0)} from ${part.source} to ${part.rank} over ${part.transport}`;
  if (part.name === "recovery") return `after ${part.rank}: ${part.cause}`;
  return part.rank ? `on ${part.rank}` : "";
}
