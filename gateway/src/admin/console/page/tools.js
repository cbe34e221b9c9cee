// The Tools page: the pinned tools whose definitions have changed since they were reviewed.

import { get } from "./api.js";
import { badge, definitionList, empty, h, heading, note, withCode } from "./dom.js";
import { count, formatTime } from "./format.js";
import { live } from "./live.js";

/** @param {ViewContext} visit */
export function toolsView(visit) {
  const load = () => Promise.all([get("pins", visit.signal), get("me", visit.signal)]);
  /** @param {[{changed: ChangedTool[], pinned: number}, Me]} loaded */
  const draw = ([{ changed, pinned }, { observing, has_replicas }]) => [
    has_replicas && pinned > 0 && note("This page shows only the changes that one replica saw."),
    changed.map((tool) => card(tool, observing)),
    !changed.length && empty(withCode(nothingChanged(pinned))),
  ];
  return [heading("Tools"), live(visit, load, draw)];
}

/** @param {number} pinned */
function nothingChanged(pinned) {
  return pinned
    ? `The configuration pins ${count(pinned, "tool")}, and the gateway has seen no change.`
    : "No tool is pinned. `reachgate pin --add` pins every MCP tool that has a capability.";
}

/** @param {ChangedTool} tool @param {boolean} isObserving */
function card(tool, isObserving) {
  const { capability, pinned, found, since } = tool;
  const state = isObserving ? badge("warn", "changed") : badge("bad", "withheld");
  return h(
    "article",
    // The digest is in the key, so that a text which is being read is not replaced unnoticed.
    { class: "card", "data-row": `${capability} ${found}` },
    h("h2", {}, capability, " ", state),
    note(
      "Its server describes this tool differently than when it was reviewed. ",
      isObserving
        ? "In observe mode, clients still see it and may call it."
        : "Clients do not see it, and its calls are refused.",
    ),
    definitionList([
      ["Since", `${formatTime(since)} UTC`],
      ["Reviewed", h("code", {}, pinned)],
      ["Now", h("code", {}, found)],
      ["Difference", difference(tool)],
      ["To accept it", h("code", { class: "command" }, `reachgate pin --accept ${found}`)],
    ]),
  );
}

/** @param {ChangedTool} tool */
function difference({ difference: lines, has_reviewed }) {
  if (!lines.length) return withCode("It is too large to show here. `reachgate pin` shows it.");
  const line = (/** @type {string} */ text) =>
    h(text.startsWith("+") ? "ins" : text.startsWith("-") ? "del" : "span", {}, text);
  return [
    !has_reviewed &&
      note(
        withCode(
          "`reachgate.pins.json` lacks the text that was reviewed, so every line is shown as new.",
        ),
      ),
    h("pre", { class: "difference" }, lines.map(line)),
  ];
}
