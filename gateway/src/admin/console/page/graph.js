// The Graph page: which agents may call each other, and how their calls were decided.

import { get } from "./api.js";
import { badge, empty, field, h, heading, note, select, svg, table } from "./dom.js";
import { count, formatTime, shorten } from "./format.js";
import { layOut, NODE } from "./layout.js";
import { live } from "./live.js";
import { href, navigateTo } from "./routes.js";

/** A drawing with more edges than this is unreadable. The table below it lists more. */
const MAX_DRAWN = 60;
const MAX_ROWS = 300;
const KINDS = { used: "called", idle: "granted, not called", stopped: "only refused or held" };

/** @param {ViewContext} visit */
export function graphView({ params, signal }) {
  const [since, agent] = [params.get("since") ?? "1h", params.get("agent")];
  const spans = ["5m", "1h", "24h", "7d"].map(
    (span) => /** @type {[string, string]} */ ([span, span]),
  );
  const span = select("since", spans, since);
  span.dataset.key = "since";
  span.addEventListener("change", () => navigateTo(href("", { since: span.value, agent })));
  const load = () => get(`graph?${new URLSearchParams({ since })}`, signal);
  return [
    heading(
      agent ? `Calls to and from ${agent}` : "Delegation graph",
      agent && h("a", { href: href("", { since }) }, "All agents"),
      field("Last", span),
    ),
    live(signal, load, (/** @type {Graph} */ graph) => draw(graph, since, agent)),
  ];
}

/** @param {Graph} graph @param {string} since @param {string | null} agent */
function draw(graph, since, agent) {
  const stopped = (/** @type {Edge} */ edge) => Math.sign(edge.refused + edge.held);
  const edges = graph.edges
    .filter(({ from, to }) => !agent || from === agent || to === agent)
    .sort((one, other) => stopped(other) - stopped(one) || other.allowed - one.allowed);
  if (!edges.length) return empty("There are no grants or calls to show.");
  // Keep the edges sorted by name, so that the layout does not move when the counts change.
  const busiest = new Set(edgesToDraw(edges));
  const drawn = graph.edges.filter((edge) => busiest.has(edge));
  const legend = Object.entries(KINDS).map(([kind, text]) => h("li", { class: kind }, text));
  const rows = edges.slice(0, MAX_ROWS).map((edge) => row(edge, since));
  return [
    h(
      "figure",
      { class: "card" },
      h("div", { class: "canvas" }, diagram(graph, drawn, since)),
      h("ul", { class: "legend" }, legend),
    ),
    note(
      graph.calls_cut && graph.oldest
        ? `The counts cover only the last ${count(graph.calls, "call")}, since ${formatTime(graph.oldest)} UTC.`
        : `${count(graph.calls, "call")} in this period.`,
      edges.length > drawn.length &&
        ` ${drawn.length} of ${edges.length} pairs of agents are drawn.`,
      edges.length > MAX_ROWS && ` The table lists the first ${MAX_ROWS}.`,
      graph.grants_cut && " Some pairs that have a grant but no calls are left out.",
      " Choose an agent to see only its neighbours.",
    ),
    table(["Caller", "Callee", "Allowed", "Held", "Refused", "Granted"], rows),
  ];
}

/**
 * Chooses the edges to draw. In a large policy, edges without calls are left out, because they
 * would hide the others.
 * @param {Edge[]} edges
 */
function edgesToDraw(edges) {
  const all = edges.filter(({ from, to }) => from !== to);
  const used = all.filter(({ allowed, held, refused }) => allowed + held + refused > 0);
  return (all.length > MAX_DRAWN && used.length ? used : all).slice(0, MAX_DRAWN);
}

/** @param {Graph} graph @param {Edge[]} edges @param {string} since */
function diagram(graph, edges, since) {
  const agents = graph.agents
    .filter(({ name }) => edges.some(({ from, to }) => from === name || to === name))
    .sort((one, other) => Number(other.starts_tasks) - Number(one.starts_tasks));
  const names = agents.map(({ name }) => name);
  const { width, height, boxes, routes } = layOut(names, edges);
  const nodes = agents.map(({ name, starts_tasks }) => {
    const { x, y } = boxes[name];
    return svg(
      "a",
      { href: href("", { since, agent: name }), class: starts_tasks ? "node origin" : "node" },
      svg("title", {}, starts_tasks ? `${name}, which starts tasks` : name),
      svg("rect", { x, y: y - NODE.height / 2, ...NODE, rx: starts_tasks ? NODE.height / 2 : 8 }),
      svg("text", { x: x + NODE.width / 2, y }, shorten(name, 18)),
    );
  });
  const arrowheads = Object.keys(KINDS).map((kind) => {
    const size = { markerWidth: 10, markerHeight: 10, markerUnits: "userSpaceOnUse" };
    const place = { id: kind, class: kind, refX: 2, refY: 5, orient: "auto", ...size };
    return svg("marker", place, svg("path", { d: "M0 0L10 5L0 10z" }));
  });
  const arrows = routes.map(({ edge, slots }) => arrow(edge, slots, routes));
  const attributes = { class: "graph", width, height, viewBox: `0 0 ${width} ${height}` };
  const [lines, labels] = [arrows.map(({ line }) => line), arrows.map(({ label }) => label)];
  return svg("svg", attributes, svg("defs", {}, arrowheads), lines, labels, nodes);
}

/** @typedef {import("./layout.js").Slot} Slot */

/** @param {Edge} edge @param {Slot[]} slots @param {{slots: Slot[]}[]} routes */
function arrow(edge, slots, routes) {
  const isForward = slots[0].column < slots[1].column;
  const [exit, entry, head] = isForward ? [NODE.width, 0, -9] : [0, NODE.width, 9];
  let [path, middle] = ["", { x: 0, y: 0 }];
  slots.slice(1).forEach((to, index) => {
    const from = slots[index];
    const [x0, y0] = [from.x + exit, port(from, to, slots, routes)];
    const [x1, y1] = [to.x + entry + (to.name ? head : 0), port(to, from, slots, routes)];
    const x = (x0 + x1) / 2;
    path += `${index ? "L" : "M"}${x0} ${y0}C${x} ${y0} ${x} ${y1} ${x1} ${y1}`;
    if (index === 0)
      middle = to.name ? { x, y: (y0 + y1) / 2 } : { x: to.x + NODE.width / 2, y: y1 };
  });
  const kind = edge.allowed ? "used" : edge.refused + edge.held ? "stopped" : "idle";
  const weight = 1.5 + Math.min(3, Math.log10(1 + edge.allowed));
  const style = { class: `edge ${kind}`, "stroke-width": weight, "marker-end": `url(#${kind})` };
  /** @param {number} number @param {string} word @param {number} offset @param {string} [tone] */
  const line = (number, word, offset, tone) =>
    number > 0 &&
    svg("tspan", { x: middle.x, y: middle.y + offset, class: tone }, `${number} ${word}`);
  const counts = [
    line(edge.allowed, "allowed", -11),
    line(edge.refused, "refused", edge.allowed ? 12 : -11, "bad"),
    line(edge.held, "held", edge.allowed && edge.refused ? 26 : 12, "warn"),
  ];
  return {
    line: svg("path", { d: path, ...style }),
    label: svg("text", { class: "label" }, counts),
  };
}

/**
 * The y coordinate at which an edge meets a slot. The edges on one side of a box are spread along
 * that side, so that they do not overlap.
 * @param {Slot} slot @param {Slot} neighbour @param {Slot[]} own @param {{slots: Slot[]}[]} routes
 */
function port(slot, neighbour, own, routes) {
  const next = (/** @type {Slot[]} */ slots) => slots.find((s) => s.column === neighbour.column);
  const side = routes
    .map(({ slots }) => slots)
    .filter((slots) => slots.includes(slot) && next(slots))
    .sort((one, other) => (next(one)?.y ?? 0) - (next(other)?.y ?? 0));
  const gap = Math.min(12, (NODE.height - 12) / side.length);
  return slot.y + (side.indexOf(own) - (side.length - 1) / 2) * gap;
}

/** @param {Edge} edge @param {string} since */
function row({ from, to, granted, more_granted, allowed, held, refused }, since) {
  /** @param {number} number @param {string} decision @param {"good" | "warn" | "bad"} tone */
  const calls = (number, decision, tone) => {
    const address = href("calls", { decision, caller: from, callee: to, since });
    return number > 0 && h("a", { href: address }, badge(tone, number));
  };
  const more = more_granted ? ` and ${more_granted} more` : "";
  return [
    ...[from, to].map((agent) => h("a", { href: href("", { since, agent }) }, agent)),
    calls(allowed, "allow", "good"),
    calls(held, "hold", "warn"),
    calls(refused, "deny,would_deny", "bad"),
    granted.length ? h("code", {}, granted.join(", "), more) : h("small", {}, "nothing"),
  ];
}
