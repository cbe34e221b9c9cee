// The Graph page: which agents may call each other, and how their calls were decided.

import { get } from "./api.js";
import { UNKNOWN_CALLER } from "./call.js";
import { countLink, figure } from "./diagram.js";
import { badge, empty, field, h, heading, note, select, table } from "./dom.js";
import { count, formatTime } from "./format.js";
import { live } from "./live.js";
import { hasReplicas, oneReplicaNote } from "./replicas.js";
import { href, navigateTo } from "./routes.js";

/** A drawing with more edges than this is unreadable. The table below it lists more. */
const MAX_DRAWN = 60;
const MAX_ROWS = 300;

/** @param {ViewContext} visit */
export function graphView(visit) {
  const { params, signal } = visit;
  const [since, agent] = [params.get("since") ?? "1h", params.get("agent")];
  const spans = ["5m", "1h", "24h", "7d"].map(
    (span) => /** @type {[string, string]} */ ([span, span]),
  );
  const span = select("since", spans, since);
  span.dataset.key = "since";
  span.addEventListener("change", () => navigateTo(href("", { since: span.value, agent })));
  return [
    heading(
      agent ? `Calls to and from ${agent}` : "Graph",
      agent && h("a", { href: href("", { since }) }, "All agents"),
      field("Last", span),
    ),
    live(
      visit,
      () => load(since, signal),
      (graph) => [graph.isOneReplica && oneReplicaNote(), draw(graph, since, agent)],
    ),
  ];
}

/** @param {string} since @param {AbortSignal} signal @returns {Promise<GraphPage>} */
async function load(since, signal) {
  /** @type {[Graph, {blocks: Block[]} | null, boolean]} */
  const [graph, answer, isOneReplica] = await Promise.all([
    get(`graph?${new URLSearchParams({ since })}`, signal),
    // If the state store is down, the calls are still worth showing.
    get("blocks", signal).catch(() => null),
    hasReplicas(signal),
  ]);
  const nothing = { granted: [], more_granted: 0, allowed: 0, held: 0 };
  for (const [to, refused] of Object.entries(graph.unidentified))
    graph.edges.push({ from: UNKNOWN_CALLER, to, refused, ...nothing });
  const blocked = answer?.blocks.flatMap(({ agent }) => agent ?? []) ?? [];
  return { ...graph, blocked, lacksBlocks: !answer, isOneReplica };
}

/** @param {GraphPage} graph @param {string} since @param {string | null} agent */
function draw(graph, since, agent) {
  const stopped = (/** @type {Edge} */ edge) => Math.sign(edge.refused + edge.held);
  const edges = graph.edges
    .filter(({ from, to }) => !agent || from === agent || to === agent)
    .sort((one, other) => stopped(other) - stopped(one) || other.allowed - one.allowed);
  if (!edges.length) return empty("There are no grants or calls to show.");
  // The edges are shown sorted by name, so that nothing moves when the counts change.
  const [drawn, listed] = [edgesToDraw(edges), edges.slice(0, MAX_ROWS)]
    .map((chosen) => new Set(chosen))
    .map((chosen) => graph.edges.filter((edge) => chosen.has(edge)));
  const rows = listed.map((edge) => row(edge, graph.blocked, since));
  return [
    drawn.length > 0 && figure(graph, drawn, since),
    note(
      graph.calls_cut && graph.oldest
        ? `The counts cover only the last ${count(graph.calls, "call")}, since ${formatTime(graph.oldest)} UTC.`
        : `${count(graph.calls, "call")} in this period.`,
      edges.length > MAX_DRAWN && ` ${drawn.length} of ${edges.length} pairs of agents are drawn.`,
      edges.length > MAX_ROWS && ` The table lists ${MAX_ROWS} of them.`,
      graph.grants_cut && " Some pairs that have a grant but no calls are left out.",
      graph.lacksBlocks && " The blocks could not be read, so no agent is marked as blocked.",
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
  const all = edges.filter(({ from, to }) => to && from !== to);
  const used = all.filter(({ allowed, held, refused }) => allowed + held + refused > 0);
  return (all.length > MAX_DRAWN && used.length ? used : all).slice(0, MAX_DRAWN);
}

/** @param {Edge} edge @param {string[]} blocked @param {string} since */
function row(edge, blocked, since) {
  const { from, to, granted, more_granted } = edge;
  const agentCell = (/** @type {string} */ agent) => [
    h(
      "span",
      { class: "agent" },
      agent ? h("a", { href: href("", { since, agent }) }, agent) : "no known agent",
      blocked.includes(agent) && badge("bad", "blocked"),
    ),
    agent === UNKNOWN_CALLER && h("small", {}, "wrong or missing credential"),
  ];
  /** @param {"allowed" | "held" | "refused"} word @param {"good" | "warn" | "bad"} tone */
  const calls = (word, tone) =>
    edge[word] > 0 && h("a", countLink(edge, word, since), badge(tone, edge[word]));
  const more = more_granted ? ` and ${more_granted} more` : "";
  const cells = [
    agentCell(from),
    agentCell(to),
    calls("allowed", "good"),
    calls("held", "warn"),
    calls("refused", "bad"),
    granted.length ? h("code", {}, granted.join(", "), more) : h("small", {}, "nothing"),
  ];
  return { key: `${from} ${to}`, cells };
}
