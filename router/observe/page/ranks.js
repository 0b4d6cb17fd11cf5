// A model's stages from left to right, with their ranks and what flows between them.

const CARDS = 6; // a stage with more ranks than this is drawn as cells
const FULL = 0.9;

const tone = (state) => ({ ready: "good", draining: "warn" })[state] ?? "bad";
const ROLES = ["encode", "prefill", "decode", "denoise", "vae"];
const PAINTING = ["encode", "denoise", "vae"];
const stagesOf = (model) => ({ image: PAINTING, video: PAINTING, embedding: ["prefill"], reranker: ["prefill"] })[model.kind] ?? ["prefill", "decode"];
/** In order: the roles that have ranks, and those that are `needed`. */
const rolesOf = (ranks, needed) => ROLES.filter((role) => needed.includes(role) || ranks.some((rank) => rank.role === role));

function drawStages(model, ranks, recent, { query, ...picked }) {
  const of = (role) => ranks.filter((rank) => rank.role === role);
  const mixed = of("mixed").length > 0;
  const matches = (rank) => [rank.id, rank.host, rank.address, rank.state, rank.version].join(" ").toLowerCase().includes(query);
  const stage = (role) => drawStage(role, of(role), of(role).filter(matches), picked);
  return [
    h("div.stage.queue", h("h3", "Router"), h("b", amount(model.waiting)), "waiting", h("b", amount(model.running)), "running"),
    h(`div.flow.plain.${model.running ? "moving" : ""}`, h("div.arrow")),
    rolesOf(ranks, mixed ? [] : stagesOf(model)).map((role, index) => [index > 0 && drawFlow(role, of(role), recent), stage(role)]),
    mixed && stage("mixed"),
  ];
}

function drawFlow(role, pullers, recent) {
  const flows = Object.entries(recent).filter(([name]) => name.startsWith(`handoff:${role}:`));
  const rate = sum(flows.map(([, rate]) => rate));
  const transports = rate ? flows.map(([name]) => name.split(":")[2]) : pullers.flatMap((rank) => rank.transports);
  return h(
    `div.flow.${rate ? "moving" : ""}`,
    { title: `Handoffs to ${role}` },
    h("b", rate ? `${bytes(rate)}/s` : "idle"),
    h("div.arrow"),
    h("span", [...new Set(transports)].sort().join(" + ") || "handoff"),
  );
}

function drawStage(role, ranks, shown, { chosen, cursor }) {
  const ready = ranks.filter((rank) => rank.state === "ready");
  const total = (field) => sum(ready.map((rank) => rank[field]));
  const crowded = shown.length > CARDS;
  const troubled = shown.filter((rank) => rank.state !== "ready" && rank.address !== chosen);
  troubled.sort((one, other) => (one.state === "draining") - (other.state === "draining"));
  const cards = crowded ? [...shown.filter((rank) => rank.address === chosen), ...troubled.slice(0, 2)] : shown;
  const tabStop = shown.find((rank) => rank.address === cursor) ?? shown[0]; // the arrow keys reach the other cells
  return h(
    `div.stage.${role}`,
    { "data-key": role, style: `--weight: ${Math.sqrt(Math.max(1, ranks.length / 100))}` },
    h("div.row", h("h3", role), h(`span.${ready.length === ranks.length ? "quiet" : "bad"}`, `${ready.length} of ${ranks.length} ready`)),
    crowded && [
      h("div.row.quiet", `${amount(total("running"))} running · ${amount(total("queued"))} queued · cache ${percent(total("cache") / ready.length || 0)}`),
      h("div.cells", { "data-key": "cells", role: "toolbar", "aria-label": `${role} ranks` }, shown.map((rank) => drawCell(rank, rank.address === chosen, rank === tabStop))),
    ],
    h("div.cards", cards.map(drawCard)),
    !shown.length && h(`p.empty.${ranks.length ? "" : "bad"}`, ranks.length ? "No match" : "No rank has this role"),
  );
}

const percent = (share) => `${Math.round(share * 100)}%`;

function drawCell(rank, chosen, isTabStop) {
  return h(`button.cell.${tone(rank.state)}.${rank.cache >= FULL ? "full" : ""}.${chosen ? "chosen" : ""}`, {
    "data-key": rank.address,
    "data-rank": rank.address,
    "aria-pressed": chosen,
    tabindex: isTabStop ? 0 : -1,
    style: `--use: ${percent(0.2 + 0.8 * rank.cache)}`,
    title: `${rank.id} on ${rank.host}: ${rank.state}, cache ${percent(rank.cache)}`,
  });
}

/** The cell to which a key moves the focus, if any. */
function cellTowards(cell, key) {
  const cells = [...cell.parentNode.children];
  const [index, columns] = [cells.indexOf(cell), cells.filter((each) => each.offsetTop === cells[0].offsetTop).length];
  const to = { ArrowLeft: index - 1, ArrowRight: index + 1, ArrowUp: index - columns, ArrowDown: index + columns, Home: 0, End: cells.length - 1 };
  return key in to && (cells[to[key]] ?? cell);
}

function drawSpeculation({ proposer, acceptance, speedup }) {
  return h(
    "div.row.quiet",
    { title: "Speculation: the share of proposed tokens that were accepted, and the speed over plain decoding" },
    h("span", `${proposer}: ${percent(acceptance)} accepted`),
    h("span", `${speedup.toFixed(1)}×`),
  );
}

function drawTier({ name, size, capacity, speed, problem }) {
  const meter = h("div.meter", h("i", { style: `width: ${percent(Math.min(size / capacity, 1))}` }));
  const title = `Cache tier: ${bytes(size)} of ${bytes(capacity)}` + (speed ? `, restored at ${bytes(speed)}/s` : "");
  return h("div.row.quiet", { title }, name, problem ? h("span.warn.clip", problem) : [meter, bytes(size)]);
}

function drawCard(rank) {
  const load = `${rank.running} running · ${rank.queued} queued`;
  return h(
    `div.rank.${rank.state}`,
    { title: `${rank.address} on ${rank.host}, with ${plural(rank.in_flight, "request")} from this router` },
    h("div.row", h("code", rank.id), h("span.quiet.clip", { style: "flex: 1" }, rank.version && `${rank.version} on `, rank.host), h(`span.dot.${tone(rank.state)}`, rank.state)),
    rank.state === "down"
      ? h("p.quiet", `No answer from ${rank.address}`)
      : [
          h("div.row.quiet", "cache", h(`div.meter.${rank.cache >= FULL ? "full" : ""}`, h("i", { style: `width: ${percent(rank.cache)}` })), percent(rank.cache)),
          rank.tiers?.map(drawTier),
          h("div.row", h("span", load), h("span.quiet.clip", rank.pulls.join(" + "))),
          rank.speculation && drawSpeculation(rank.speculation),
        ],
    rank.note && h("p.warn", rank.note),
  );
}
