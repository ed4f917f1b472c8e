import { Span, parse } from "./metrics.js";

const WINDOW_POLLS = 15, HISTORY_POLLS = 120, MAX_ROWS = 12;
const pages = [], history = [];
const byId = (id) => document.getElementById(id);

const shown = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");
const count = shown((value) => Math.round(value).toLocaleString("en"));
const rate = shown((value) => `${value.toFixed(1)}/s`);
const percent = shown((value) => `${Math.round(100 * value)}%`);
const time = shown((value) => (value < 1 ? `${(value * 1000).toFixed(value < 0.01 ? 1 : 0)} ms` : `${value.toFixed(2)} s`));
const short = (url) => url.replace(/^https?:\/\//, "") || "–";

const met = (span) => span.growth("requests_total", { slo: "met" });
const offered = (span) => met(span) + span.growth("requests_total", { slo: "missed" });
const share = (span, part, whole, labels) => span.growth(`worker_${part}_tokens_total`, labels) / span.growth(`worker_${whole}_tokens_total`, labels);
const percentiles = (name) => [(span) => span.quantile(name, 0.5), "p99", (span) => span.quantile(name, 0.99)];

// A title, a format, a figure, and perhaps the name of a second figure and that figure.
const TILES = [
  ["Goodput", rate, (span) => met(span) / span.seconds, "offered", (span) => offered(span) / span.seconds],
  ["Within the SLO", percent, (span) => met(span) / offered(span)],
  ["Median TTFT", time, ...percentiles("time_to_first_token_seconds")],
  ["Median ITL", time, ...percentiles("inter_token_latency_seconds")],
  ["Cache hit rate", percent, (span) => share(span, "cache_hit", "cache_lookup"), "predicted", (span) => share(span, "predicted_cached", "prompt")],
  ["Waiting", count, (span) => span.now("waiting_requests")],
];

// Children are nodes or text, never markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function fill(id, headings, rows, classOf = () => "") {
  const head = element("tr", {}, ...headings.map((text) => element("th", {}, text)));
  const body = rows.map((cells, at) => element("tr", { className: classOf(at) }, ...cells.map((cell) => element("td", {}, ...[cell].flat()))));
  byId(id).replaceChildren(...(rows.length ? [head, ...body] : []));
}

function plot(lines) {
  const svg = (tag, attributes) => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    return made;
  };
  const top = Math.max(...lines.flat().filter(Number.isFinite), 1e-9);
  const chart = svg("svg", { viewBox: `0 0 ${Math.max(history.length - 1, 1)} 1`, preserveAspectRatio: "none", "aria-hidden": true });
  for (const [number, values] of lines.entries()) {
    const points = values.flatMap((value, at) => (Number.isFinite(value) ? [`${at},${1 - value / top}`] : []));
    chart.prepend(svg("polyline", { points: points.join(" "), class: number ? "second" : "" }));
  }
  return chart;
}

function showTiles(span) {
  history.push(TILES.map(([, , first, , second]) => [first(span), second?.(span)]));
  if (history.length > HISTORY_POLLS) history.shift();
  const tiles = TILES.map(([title, format, , name], at) => {
    const [first, second] = history.at(-1)[at];
    const note = element("span", { className: "second" }, name ? ` ${name} ${format(second)}` : "");
    const lines = [0, 1].map((line) => history.map((figures) => figures[at][line]));
    return element("section", {}, element("h2", {}, title), element("span", { className: "figure" }, format(first)), note, plot(lines));
  });
  byId("tiles").replaceChildren(...tiles);
}

function showWorkers(span, workers) {
  const gauge = (value) => [percent(value), element("meter", { value: Number.isFinite(value) ? value : 0 })];
  const rows = workers.map((each) => {
    const own = { worker: each.url };
    return [
      short(each.url),
      each.role,
      each.node,
      each.healthy ? (each.draining ? "draining" : "up") : (each.problem ?? "down"),
      count(each.in_flight_requests + each.replicas_requests + each.foreign_requests),
      time(span.now("worker_prefill_backlog_seconds", own)),
      time(each.step_seconds),
      gauge(span.now("worker_kv_usage_ratio", own)),
      gauge((each.blocks.gpu + each.blocks.modelled) / each.capacity_blocks),
      percent(share(span, "cache_hit", "cache_lookup", own)),
      each.index.split(":")[0],
    ];
  });
  const headings = ["Worker", "Role", "Node", "State", "Requests", "Prefill queued", "Step", "KV in use", "Cache filled", "Hit rate", "Index"];
  fill("workers", headings, rows, (at) => (workers[at].healthy ? "" : "bad"));
}

function showFlows(span) {
  const flows = span.series("worker_transfers_total").filter((each) => each.growth).sort((a, b) => b.growth - a.growth);
  byId("flows-part").hidden = !flows.length;
  const rows = flows.slice(0, MAX_ROWS).map(({ labels, growth }) => [
    `${short(labels.prefiller)} → ${short(labels.worker)}`,
    [rate(growth / span.seconds), element("meter", { value: growth / flows[0].growth })],
  ]);
  fill("flows", ["Pair", "Transfers"], rows);
}

function showRequests(records) {
  const rows = records.map((each) => [
    element("button", { onclick: () => explain(each) }, each.id.slice(0, 8)),
    String(each.status),
    each.prefiller ? `${short(each.prefiller)} → ${short(each.worker)}` : short(each.worker),
    count(each.prompt_tokens),
    time(each.wait_seconds),
    time(each.ttft_seconds),
    each.met_slo === null ? "–" : each.met_slo ? "met" : "missed",
  ]);
  fill("requests", ["Id", "Status", "Worker", "Prompt", "Wait", "TTFT", "SLO"], rows, (at) => (records[at].met_slo === false ? "bad" : ""));
}

function explain({ id, prompt_tokens, worker, prefiller, candidates }) {
  const known = candidates ? "" : " Its candidates were not noted.";
  byId("verdict").textContent = `${id ? `Request ${id}` : "A dry run"}: ${count(prompt_tokens)} prompt tokens.${known}`;
  const rows = (candidates ?? []).map((each) => [
    short(each.worker),
    count(each.cached_tokens),
    ...[each.backlog_seconds, each.prefill_seconds, each.transfer_seconds, each.step_seconds].map(time),
    count(each.in_flight),
  ]);
  const chosen = (at) => ([worker, prefiller].includes(candidates[at].worker) ? "chosen" : "");
  fill("candidates", ["Candidate", "Cached", "Queued", "Prefill", "Transfer", "Step", "Requests"], rows, chosen);
}

class Refusal extends Error {}

async function call(path, options = {}) {
  const key = byId("key").value;
  const reply = await fetch(path, { ...options, headers: key ? { authorization: `Bearer ${key}` } : {} });
  byId("key-form").hidden = reply.status !== 401;
  if (!reply.ok) throw new Refusal((await reply.json()).error.message);
  return reply;
}

const admin = async (path, options) => (await call(`admin/${path}`, options)).json();

async function refresh() {
  const status = await (await call("status")).json();
  const page = await (await call("metrics")).text();
  pages.push(parse(page));
  if (pages.length > WINDOW_POLLS + 1) pages.shift();
  const span = new Span(pages[0], pages.at(-1));
  showTiles(span);
  showWorkers(span, status.workers);
  showFlows(span);
  const facts = [status.ready ? (status.problem ?? "Ready") : "Not ready", `policy ${status.policy}`, `Redis ${status.redis}`, `${status.other_replicas} other replicas`];
  byId("state").textContent = [...facts, `figures of the last ${Math.round(span.seconds)} s`].join(" · ");
  // A list that moved under the pointer could not be clicked.
  if (byId("requests").matches(":hover")) return;
  await admin("requests").then((records) => showRequests(records.slice(0, MAX_ROWS)), (error) => fill("requests", [""], [[error.message]]));
}

async function poll() {
  try {
    await refresh();
    byId("state").className = "";
  } catch (error) {
    byId("state").className = "bad";
    byId("state").textContent = error instanceof Refusal ? error.message : "The router does not answer";
  }
  setTimeout(poll, 1000);
}

byId("key-form").onsubmit = (event) => event.preventDefault();
byId("ask").onsubmit = (event) => {
  event.preventDefault();
  const text = byId("question").value.trim();
  const asked = text.startsWith("{") ? admin("dry-run", { method: "POST", body: text }) : admin(`requests/${encodeURIComponent(text || "-")}`);
  asked.then(explain, (error) => {
    byId("verdict").textContent = error.message;
    fill("candidates", [], []);
  });
};
poll();
