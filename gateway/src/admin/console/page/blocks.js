// Shutting out an agent, an end user or a capability.

import { get } from "./api.js";
import { empty, field, h, heading, note, select, table } from "./dom.js";
import { clock } from "./format.js";
import { live } from "./live.js";
import { confirmOrder, orderButton } from "./order.js";

/** @type {["agent" | "subject" | "capability", string][]} */
const KINDS = [
  ["agent", "agent"],
  ["subject", "end user"],
  ["capability", "capability"],
];

/** @param {Visit} visit */
export function blocksView({ signal }) {
  const headings = ["Kind", "Name", "By", "Since (UTC)", "Reason", "Order"];
  const draw = (/** @type {{blocks: Block[]}} */ { blocks }) =>
    blocks.length ? table(headings, blocks.map(row)) : empty("Nothing is blocked.");
  return [heading("Blocks"), blockForm(), live(signal, () => get("blocks", signal), draw)];
}

function blockForm() {
  const [kind, name] = [select("kind", KINDS), h("input", { required: true, spellcheck: "false" })];
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    confirmOrder({
      verb: "Block",
      tone: "danger",
      title: `Block the ${KINDS[kind.selectedIndex][1]} ${name.value.trim()}?`,
      describe: () => note("Every call with it anywhere in its chain is refused from now on."),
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
  const lift = orderButton({
    verb: "Unblock",
    title: `Unblock the ${kind} ${block[key]}?`,
    describe: () => note("Its calls are decided by the policy again."),
    path: "unblock",
    body: { [key]: block[key] },
  });
  return [kind, h("b", {}, block[key]), block.operator, clock(block.time), block.reason, lift];
}
