// The Blocks page: lists, adds and removes blocks on agents, end users and capabilities.

import { get } from "./api.js";
import { empty, field, h, heading, note, select, table } from "./dom.js";
import { formatTime } from "./format.js";
import { live } from "./live.js";
import { actionButton, confirmAction } from "./action.js";

/** @type {["agent" | "subject" | "capability", string][]} */
const KINDS = [
  ["agent", "agent"],
  ["subject", "end user"],
  ["capability", "capability"],
];

/** @param {ViewContext} visit */
export function blocksView({ signal }) {
  const headings = ["Kind", "Name", "Blocked by", "Since (UTC)", "Reason", "Action"];
  const draw = (/** @type {{blocks: Block[]}} */ { blocks }) =>
    blocks.length ? table(headings, blocks.map(row)) : empty("Nothing is blocked.");
  return [heading("Blocks"), blockForm(), live(signal, () => get("blocks", signal), draw)];
}

function blockForm() {
  const [kind, name] = [select("kind", KINDS), h("input", { required: true, spellcheck: "false" })];
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    confirmAction({
      verb: "Block",
      tone: "danger",
      title: `Block the ${KINDS[kind.selectedIndex][1]} ${name.value.trim()}?`,
      describe: () =>
        note("The gateway will refuse every call that has this name anywhere in its chain."),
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

/** @param {Block} block */
function row(block) {
  const [key, kind] = KINDS.find(([key]) => key in block) ?? KINDS[0];
  const unblockButton = actionButton({
    verb: "Unblock",
    title: `Unblock the ${kind} ${block[key]}?`,
    describe: () => note("The policy will decide these calls again."),
    path: "unblock",
    body: { [key]: block[key] },
  });
  return [
    kind,
    h("b", {}, block[key]),
    block.operator,
    formatTime(block.time),
    block.reason,
    unblockButton,
  ];
}
