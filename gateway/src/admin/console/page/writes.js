// Writes that may or may not have happened, and so must not be repeated yet.

import { get } from "./api.js";
import { taskLink } from "./call.js";
import { empty, facts, h, heading, note, table } from "./dom.js";
import { clock } from "./format.js";
import { live } from "./live.js";
import { orderButton } from "./order.js";

/** @param {Visit} visit */
export function writesView({ signal }) {
  const headings = ["Time (UTC)", "Capability", "Rule", "Call", "Task", "Order"];
  const draw = (/** @type {{writes: UnknownWrite[]}} */ { writes }) =>
    writes.length ? table(headings, writes.map(row)) : empty("No write is waiting to be cleared.");
  return [
    heading("Writes of unknown outcome"),
    note("Each was sent, and no answer was seen. Find out whether it happened, then clear it."),
    live(signal, () => get("unknown-writes", signal), draw),
  ];
}

/** @param {UnknownWrite} write */
function row(write) {
  const { time, capability, rule, call } = write;
  const describe = () => [
    facts([
      ["Call", h("code", {}, call)],
      ["Sent", time],
    ]),
    note("Once it is cleared, the same write can be sent again."),
  ];
  const [title, path] = [`Clear this ${capability}?`, `unknown-writes/${call}/clear`];
  const clear = orderButton({ verb: "Clear", title, path, describe });
  return [clock(time), capability, rule, h("code", {}, call), taskLink(write), clear];
}
