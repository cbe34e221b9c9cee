// Draws the picture on the Graph page: a box for each agent, and an arrow for each pair.

import { UNKNOWN_CALLER } from "./call.js";
import { h, svg } from "./dom.js";
import { shorten } from "./format.js";
import { layOut, NODE } from "./layout.js";
import { href } from "./routes.js";

const KINDS = { used: "called", idle: "granted, not called", stopped: "only refused or held" };
const DECISIONS = { allowed: "allow", held: "hold", refused: "deny,would_deny" };

/**
 * The attributes of a link to the calls behind one of an edge's counts.
 * @param {Edge} edge @param {keyof typeof DECISIONS} word @param {string} since
 */
export function countLink(edge, word, since) {
  const { from, to } = edge;
  const filter = from === UNKNOWN_CALLER ? { code: "UNAUTHENTICATED" } : { caller: from };
  return {
    href: href("calls", { decision: DECISIONS[word], ...filter, callee: to, since }),
    "aria-label": `${edge[word]} ${word} from ${from} to ${to || "no known agent"}`,
  };
}

/** @param {GraphPage} graph @param {Edge[]} edges @param {string} since */
export function figure(graph, edges, since) {
  const legend = Object.entries(KINDS).map(([kind, text]) => h("li", { class: kind }, text));
  return h(
    "figure",
    { class: "card" },
    h("div", { class: "canvas" }, diagram(graph, edges, since)),
    h("ul", { class: "legend" }, legend),
  );
}

/** @param {GraphPage} graph @param {Edge[]} edges @param {string} since */
function diagram(graph, edges, since) {
  const agents = [...graph.agents, { name: UNKNOWN_CALLER, starts_tasks: false }]
    .filter(({ name }) => edges.some(({ from, to }) => from === name || to === name))
    .sort((one, other) => Number(other.starts_tasks) - Number(one.starts_tasks));
  const names = agents.map(({ name }) => name);
  const { width, height, boxes, routes } = layOut(names, edges);
  const nodes = agents.map((agent) =>
    node(agent, boxes[agent.name], graph.blocked.includes(agent.name), since),
  );
  const arrowheads = Object.keys(KINDS).map((kind) => {
    const size = { markerWidth: 10, markerHeight: 10, markerUnits: "userSpaceOnUse" };
    const place = { id: kind, class: kind, refX: 2, refY: 5, orient: "auto", ...size };
    return svg("marker", place, svg("path", { d: "M0 0L10 5L0 10z" }));
  });
  const arrows = routes.map(({ edge, slots }) => arrow(edge, slots, routes, since));
  const attributes = { class: "graph", width, height, viewBox: `0 0 ${width} ${height}` };
  const [lines, labels] = [arrows.map(({ line }) => line), arrows.map(({ label }) => label)];
  return svg("svg", attributes, svg("defs", {}, arrowheads), lines, labels, nodes);
}

/** @typedef {import("./layout.js").Slot} Slot */

/**
 * @param {Graph["agents"][number]} agent @param {{x: number, y: number}} place
 * @param {boolean} isBlocked @param {string} since
 */
function node({ name, starts_tasks }, { x, y }, isBlocked, since) {
  const kind = name === UNKNOWN_CALLER ? "unknown" : starts_tasks && "origin";
  const classes = ["node", kind, isBlocked && "blocked"].filter(Boolean).join(" ");
  const middle = x + NODE.width / 2;
  return svg(
    "a",
    { href: href("", { since, agent: name }), class: classes },
    svg("title", {}, name, starts_tasks && ", an origin", isBlocked && ", blocked"),
    svg("rect", { x, y: y - NODE.height / 2, ...NODE, rx: starts_tasks ? NODE.height / 2 : 8 }),
    svg("text", { x: middle, y: isBlocked ? y - 7 : y }, shorten(name, 18)),
    isBlocked && svg("text", { x: middle, y: y + 9, class: "mark" }, "blocked"),
  );
}

/**
 * @param {Edge} edge @param {Slot[]} slots @param {{slots: Slot[]}[]} routes @param {string} since
 */
function arrow(edge, slots, routes, since) {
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
  /** @param {keyof typeof DECISIONS} word @param {number} offset @param {string} [tone] */
  const line = (word, offset, tone) => {
    const text = svg("text", { x: middle.x, y: middle.y + offset }, `${edge[word]} ${word}`);
    return edge[word] > 0 && svg("a", { ...countLink(edge, word, since), class: tone }, text);
  };
  const counts = [
    line("allowed", -11),
    line("refused", edge.allowed ? 12 : -11, "bad"),
    line("held", edge.allowed && edge.refused ? 28 : 12, "warn"),
  ];
  return {
    line: svg("path", { d: path, ...style }),
    label: svg("g", { class: "label" }, counts),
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
