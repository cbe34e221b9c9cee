// The Unknown writes page: the writes that may or may not have taken effect, and that a `reconcile`
// rule therefore keeps from being repeated.

import { actionButton } from "./action.js";
import { get } from "./api.js";
import { taskLink } from "./call.js";
import { definitionList, empty, h, heading, note, table } from "./dom.js";
import { formatTime } from "./format.js";
import { live } from "./live.js";

/** @param {ViewContext} visit */
export function writesView(visit) {
  const headings = ["Time (UTC)", "Capability", "Rule", "Call", "Task", "Action"];
  const draw = (/** @type {{writes: UnknownWrite[]}} */ { writes }) =>
    writes.length ? table(headings, writes.map(row)) : empty("No write is waiting to be cleared.");
  return [
    heading("Unknown writes"),
    note(
      "Each of these writes was sent, but no reply showed whether it took effect. ",
      "Find that out from the upstream, then clear the write.",
    ),
    live(visit, () => get("unknown-writes", visit.signal), draw),
  ];
}

/** @param {UnknownWrite} write */
function row(write) {
  const { time, capability, rule, call } = write;
  const describe = () => [
    definitionList([
      ["Call", h("code", {}, call)],
      ["Sent", time],
    ]),
    note("Once you clear this write, a caller can send the same write again."),
  ];
  const clear = actionButton({
    verb: "Clear",
    what: `this call of ${capability}`,
    path: `unknown-writes/${call}/clear`,
    describe,
    report: () => `Cleared ${call}. It no longer prevents calls of ${capability}.`,
  });
  const cells = [formatTime(time), capability, rule, h("code", {}, call), taskLink(write), clear];
  return { key: `${call} ${rule}`, cells };
}
