// Who may call whom, who did, and what was refused.

import { get } from "./api.js";
import { badge, empty, field, h, heading, note, select, svg, table } from "./dom.js";
import { clock, count, shorten } from "./format.js";
import { layOut, NODE } from "./layout.js";
import { live } from "./live.js";
import { go, href } from "./routes.js";

/** More than this is no picture. The table has them all. */
const MOST_DRAWN = 60;
const MOST_ROWS = 300;
const KINDS = { used: "called", idle: "granted, not called", stopped: "only refused or held" };

/** @param {Visit} visit */
export function graphView({ params, signal }) {
  const [since, agent] = [params.get("since") ?? "1h", params.get("agent")];
  const spans = ["5m", "1h", "24h", "7d"].map(
    (span) => /** @type {[string, string]} */ ([span, span]),
  );
  const span = select("since", spans, since);
  span.dataset.key = "since";
  span.addEventListener("change", () => go(href("", { since: span.value, agent })));
  const load = () => get(`graph?${new URLSearchParams({ since })}`, signal);
  return [
    heading(
      agent ? `Around ${agent}` : "Delegation graph",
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
  if (!edges.length) return empty("Nothing is granted here, and nobody has called.");
  // In order of name, so that the picture stands still while the counts change.
  const busiest = new Set(worthDrawing(edges));
  const drawn = graph.edges.filter((edge) => busiest.has(edge));
  const legend = Object.entries(KINDS).map(([kind, words]) => h("li", { class: kind }, words));
  const rows = edges.slice(0, MOST_ROWS).map((edge) => row(edge, since));
  return [
    h(
      "figure",
      { class: "card" },
      h("div", { class: "canvas" }, picture(graph, drawn, since)),
      h("ul", { class: "legend" }, legend),
    ),
    note(
      graph.calls_cut && graph.oldest
        ? `Counts are of the last ${count(graph.calls, "call")}, since ${clock(graph.oldest)} UTC.`
        : `${count(graph.calls, "call")} in this time.`,
      edges.length > drawn.length && ` ${drawn.length} of ${edges.length} pairs are drawn.`,
      edges.length > MOST_ROWS && ` ${MOST_ROWS} are listed.`,
      graph.grants_cut && " Some granted pairs without calls are left out.",
      " Choose an agent to see only its neighbours.",
    ),
    table(["Caller", "Callee", "Allowed", "Held", "Refused", "Granted"], rows),
  ];
}

/** In a large policy, the pairs without calls would bury the others. @param {Edge[]} edges */
function worthDrawing(edges) {
  const all = edges.filter(({ from, to }) => from !== to);
  const used = all.filter(({ allowed, held, refused }) => allowed + held + refused > 0);
  return (all.length > MOST_DRAWN && used.length ? used : all).slice(0, MOST_DRAWN);
}

/** @param {Graph} graph @param {Edge[]} edges @param {string} since */
function picture(graph, edges, since) {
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
  const heads = Object.keys(KINDS).map((kind) => {
    const size = { markerWidth: 10, markerHeight: 10, markerUnits: "userSpaceOnUse" };
    const place = { id: kind, class: kind, refX: 2, refY: 5, orient: "auto", ...size };
    return svg("marker", place, svg("path", { d: "M0 0L10 5L0 10z" }));
  });
  const arrows = routes.map(({ edge, slots }) => arrow(edge, slots, routes));
  const attributes = { class: "graph", width, height, viewBox: `0 0 ${width} ${height}` };
  const [lines, labels] = [arrows.map(({ line }) => line), arrows.map(({ label }) => label)];
  return svg("svg", attributes, svg("defs", {}, heads), lines, labels, nodes);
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
 * The height at which a route meets a slot. Those on one side of a box are spread along it.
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
