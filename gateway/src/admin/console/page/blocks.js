// The Blocks page: lists, adds and removes blocks on agents, end users and capabilities.

import { actionButton, confirmAction } from "./action.js";
import { get } from "./api.js";
import { empty, field, h, heading, note, select, table } from "./dom.js";
import { formatTime } from "./format.js";
import { live } from "./live.js";

/** @type {["agent" | "subject" | "capability", string][]} */
const KINDS = [
  ["agent", "agent"],
  ["subject", "end user"],
  ["capability", "capability"],
];

/** @param {ViewContext} visit */
export function blocksView(visit) {
  const headings = ["Kind", "Name", "Blocked by", "Since (UTC)", "Reason", "Action"];
  const draw = (/** @type {{blocks: Block[]}} */ { blocks }) =>
    blocks.length ? table(headings, blocks.map(row)) : empty("Nothing is blocked.");
  return [heading("Blocks"), blockForm(), live(visit, () => get("blocks", visit.signal), draw)];
}

function blockForm() {
  const kind = select("kind", KINDS);
  const name = h("input", { required: true, spellcheck: "false", autocapitalize: "none" });
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    const what = `the ${KINDS[kind.selectedIndex][1]} ${name.value.trim()}`;
    confirmAction({
      verb: "Block",
      tone: "danger",
      what,
      describe: () =>
        note("The gateway will refuse every call that has this name anywhere in its chain."),
      report: (/** @type {Block} */ block) => blockReport(what, block),
      path: "block",
      body: { [kind.value]: name.value.trim() },
    });
  };
  const controls = [field("Kind", kind), field("Name", name)];
  return h(
    "form",
    { class: "filters", onsubmit },
    controls,
    h("button", { class: "danger" }, "Block"),
  );
}

/** @param {string} what @param {Block} block */
function blockReport(what, { was_blocked, operator, time, reason }) {
  if (!was_blocked) return `Blocked ${what}.`;
  const first = `${operator} already blocked ${what} at ${formatTime(time)} UTC`;
  return [first, reason && [", saying ", h("q", {}, reason)], ". That block stays as it is."];
}

/** @param {Block} block */
function row(block) {
  const [key, kind] = KINDS.find(([key]) => key in block) ?? KINDS[0];
  const what = `the ${kind} ${block[key]}`;
  const unblockButton = actionButton({
    verb: "Unblock",
    what,
    describe: () => note("The policy will decide these calls again."),
    report: () => `Unblocked ${what}.`,
    path: "unblock",
    body: { [key]: block[key] },
  });
  const cells = [
    kind,
    h("b", {}, block[key]),
    block.operator,
    formatTime(block.time),
    block.reason,
    unblockButton,
  ];
  return { key: what, cells };
}
