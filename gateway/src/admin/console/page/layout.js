// Lays out a directed graph in columns, with each caller to the left of the agents that it calls.

export const NODE = { width: 150, height: 40 };
const [COLUMN_GAP, ROW_GAP, LANE_HEIGHT, MARGIN] = [170, 44, 4, 24];
const SWEEPS = 4;

/**
 * A position in a column. It holds an agent's box, or an edge that passes through the column (a
 * lane, whose `name` is null).
 * @typedef {{name: string | null, column: number, x: number, y: number, links: Slot[]}} Slot
 */

/**
 * @template {{from: string, to: string}} E
 * @param {string[]} names The agents, with the origins first.
 * @param {E[]} edges No edge may lead from an agent to itself.
 */
export function layOut(names, edges) {
  const depths = depthsOf(names, edges);
  /** @type {Slot[][]} */
  const columns = [];
  /** @param {string | null} name @param {number} column @returns {Slot} */
  const addSlot = (name, column) => {
    const slot = { name, column, x: MARGIN + column * (NODE.width + COLUMN_GAP), y: 0, links: [] };
    columns[column] = [...(columns[column] ?? []), slot];
    return slot;
  };
  const boxes = Object.fromEntries(
    names.map((name) => [name, addSlot(name, depths.get(name) ?? 0)]),
  );
  const routes = edges.map((edge) => {
    const [from, to] = [boxes[edge.from], boxes[edge.to]];
    const step = Math.sign(to.column - from.column);
    const length = Math.abs(to.column - from.column) - 1;
    const lanes = Array.from({ length }, (_, index) =>
      addSlot(null, from.column + step * (index + 1)),
    );
    const slots = [from, ...lanes, to];
    slots.slice(1).forEach((slot, index) => {
      slot.links.push(slots[index]);
      slots[index].links.push(slot);
    });
    return { edge, slots };
  });

  const heightOf = (/** @type {Slot} */ slot) => (slot.name ? NODE.height : LANE_HEIGHT) + ROW_GAP;
  const total = (/** @type {Slot[]} */ column) =>
    column.reduce((sum, slot) => sum + heightOf(slot), 0);
  const height = Math.max(0, ...columns.map(total));
  const stack = (/** @type {Slot[]} */ column) => {
    let top = (height - total(column)) / 2;
    for (const slot of column) {
      slot.y = top + heightOf(slot) / 2;
      top += heightOf(slot);
    }
  };
  // Moving each slot towards its neighbours removes most edge crossings.
  const meanNeighbourY = (/** @type {Slot} */ { links, y }) =>
    links.length ? links.reduce((sum, link) => sum + link.y, 0) / links.length : y;
  columns.forEach(stack);
  for (let sweep = 0; sweep < SWEEPS; sweep++) {
    for (const column of columns)
      stack(column.sort((one, other) => meanNeighbourY(one) - meanNeighbourY(other)));
  }
  const width = 2 * MARGIN + columns.length * (NODE.width + COLUMN_GAP) - COLUMN_GAP;
  return { width, height, boxes, routes };
}

/**
 * The length of the longest path to each agent, ignoring the edges that close a cycle.
 * @param {string[]} names @param {{from: string, to: string}[]} edges
 */
function depthsOf(names, edges) {
  const callees = (/** @type {string} */ name) =>
    edges.filter((e) => e.from === name).map((e) => e.to);
  /** @type {string[]} */
  const order = [];
  const seen = new Set();
  const walk = (/** @type {string} */ name) => {
    if (seen.has(name)) return;
    seen.add(name);
    callees(name).forEach(walk);
    order.unshift(name);
  };
  names.forEach(walk);
  const depths = new Map(names.map((name) => [name, 0]));
  order.forEach((name, index) => {
    for (const callee of callees(name).filter((callee) => order.indexOf(callee) > index)) {
      depths.set(callee, Math.max(depths.get(callee) ?? 0, (depths.get(name) ?? 0) + 1));
    }
  });
  return depths;
}
