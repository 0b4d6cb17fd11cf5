// Polls the router and draws.

let status = null;
let slots = {};
let requests = [];
let lostAt = null;
let shownModel = null; // as the router last described it
const view = { model: new URLSearchParams(location.hash.slice(1)).get("model"), chosen: null, cursor: null, opened: null };
const playground = new Playground();

async function poll() {
  try {
    const since = status && !lostAt ? status.last_slot - 1 : 0;
    status = await statusSince(since);
    lostAt = null;
  } catch (error) {
    if (error.status === 401) return askForKey();
    lostAt ??= new Date();
  }
  setTimeout(poll, document.hidden ? 10 * POLL_MS : POLL_MS);
  if (!lostAt) {
    const kept = Object.entries({ ...slots, ...status.history }).filter(([slot]) => slot > status.last_slot - POINTS - WINDOW);
    slots = Object.fromEntries(kept);
    const isBeingRead = $("hold").checked || view.opened || $("requests").querySelector(":focus-visible");
    requests = isBeingRead ? refreshed(requests, status.requests) : status.requests;
  }
  draw();
}

function askForKey() {
  $("refused").textContent = key ? "The router did not accept that key." : "";
  sessionStorage.removeItem("key");
  status = shownModel = null;
  $("main").hidden = true;
  for (const id of ["models", "about", "verdict", "notice"]) show($(id));
  $("login").hidden = false;
  $("key").focus();
}

function verdict() {
  if (lostAt) return ["bad", `No answer since ${lostAt.toLocaleTimeString("en-GB")}`];
  if (status.draining) return ["warn", "Shutting down"];
  if (!status.models.length) return ["warn", "Waiting for ranks"];
  const unserved = status.models.filter((model) => !model.ready).length;
  if (unserved) return ["bad", `No route for ${plural(unserved, "model")}`];
  const down = status.ranks.filter((rank) => tone(rank.state) === "bad").length;
  return down ? ["warn", `Serving, ${plural(down, "rank")} down`] : ["good", "Serving"];
}

function draw() {
  const [hue, words] = verdict();
  show($("verdict"), h(`span.dot.${hue}`, words));
  document.title = hue === "good" ? "Baton" : `${words} · Baton`;
  document.body.classList.toggle("stale", lostAt !== null);
  if (!status) return;

  // A router that has just restarted lists its models one by one. The chosen one keeps its place meanwhile.
  const isAway = shownModel?.name === view.model && !status.models.some(({ name }) => name === view.model);
  const models = isAway ? [...status.models, { ...shownModel, ready: false, waiting: 0, running: 0 }] : status.models;
  const model = (shownModel = models.find(({ name }) => name === view.model) ?? models[0]);
  view.model = model?.name ?? view.model;
  const ranksOf = ({ name }) => status.ranks.filter((rank) => rank.model === name);
  show($("about"), plural(status.ranks.length, "rank"), status.workers > 1 && ` · ${status.workers} router workers`);
  show($("models"), models.toSorted((one, other) => (one.name < other.name ? -1 : 1)).map((each) => drawTab(each, ranksOf(each), each === model)));
  show($("notice"), drawNotice());
  $("main").hidden = !model;
  if (!model) return;

  const ranks = ranksOf(model).sort((one, other) => (one.id < other.id ? -1 : 1));
  const rates = ratesOf(slots, model, status);
  $("find").hidden = ranks.length <= CARDS && !$("find").value;
  show($("stages"), drawStages(model, ranks, rates.at(-1), { query: $("find").value.trim().toLowerCase(), chosen: view.chosen, cursor: view.cursor }));
  show($("plots"), drawPlots(model, rates, status));
  show($("legend"), ["queue", ...rolesOf(ranks, stagesOf(model)), "handoff", "recovery"].map((name) => h(`span.key.${name}`, name)));
  const own = requests.filter((request) => request.model === model.name);
  show($("requests"), drawRequests(own, { onlyTroubled: $("troubled").checked, opened: view.opened }));
  playground.use(model);
}

function drawTab(model, ranks, chosen) {
  const ready = ranks.filter((rank) => rank.state === "ready").length;
  return h(
    "button",
    { "data-key": model.name, "data-model": model.name, "aria-pressed": chosen, title: model.name },
    h(`span.dot.${!model.ready ? "bad" : ready < ranks.length ? "warn" : "good"}`),
    h("span.clip", model.name),
    h("small.quiet", `${ready}/${ranks.length}`),
  );
}

/** A notice about ranks that belong to no listed model, or that there are no ranks at all. */
function drawNotice() {
  if (!status.ranks.length && !status.models.length) {
    return h("p.panel", "This router knows no rank yet. Start one with ", h("code", `baton node MODEL --router ${location.origin}`));
  }
  const strays = status.ranks.filter((rank) => !status.models.some(({ name }) => name === rank.model));
  const named = strays.slice(0, CARDS).map((rank) => `${rank.address} ${rank.note ?? ""}`.trim());
  return (
    strays.length > 0 &&
    h("p.panel", h("span.dot.warn", `${plural(strays.length, "rank")} still loading or out of reach: `), " ", h("code", named.join(", "), strays.length > CARDS && ", …"))
  );
}

document.addEventListener("click", ({ target }) => {
  const { model, rank, request } = target.closest("[data-model], [data-rank], [data-request]")?.dataset ?? {};
  if (model) {
    Object.assign(view, { model, opened: null });
    history.replaceState(null, "", `#${new URLSearchParams({ model })}`);
  }
  if (rank) Object.assign(view, { chosen: rank === view.chosen ? null : rank, cursor: rank });
  if (request) view.opened = request === view.opened ? null : request;
  if (model || rank || request) draw();
});
$("stages").onkeydown = (event) => {
  const cell = event.target.matches(".cell") && cellTowards(event.target, event.key);
  if (!cell) return;
  event.preventDefault();
  view.cursor = cell.dataset.rank;
  cell.focus();
  draw();
};
$("find").oninput = draw;
$("troubled").onchange = () => {
  view.opened = null;
  draw();
};
$("login").onsubmit = (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  sessionStorage.setItem("key", key);
  $("key").value = "";
  $("login").hidden = true;
  poll();
};
poll();
