// The Calls page: the audit log, newest first, with filters.

import { get } from "./api.js";
import { argumentSummary } from "./arguments.js";
import {
  approvalLink,
  callBadge,
  callDetails,
  chainOf,
  nameOf,
  resultText,
  taskLink,
} from "./call.js";
import { dialog, empty, errorMessage, h, heading, names, note, table, withCode } from "./dom.js";
import { filters } from "./filters.js";
import { count, formatTime } from "./format.js";
import { live } from "./live.js";
import { patch } from "./patch.js";
import { hasReplicas, oneReplicaNote } from "./replicas.js";
import { loadCalls } from "./task-data.js";

/** A search keeps reading older records until it has found this many calls. */
const MIN_RESULTS = 25;
const HEADINGS = [
  "Time (UTC)",
  "Decision",
  "Chain",
  "Call or action",
  "Arguments",
  "Result",
  "Task",
];

/** @typedef {CallPage & {isOneReplica: boolean}} Listing */

/** @param {ViewContext} visit */
export function callsView(visit) {
  const { params, signal, memory } = visit;
  const setLive = (/** @type {boolean} */ isLive) => {
    liveBox.checked = isLive;
    memory.isPaused = !isLive;
  };
  const onchange = () => setLive(liveBox.checked);
  const liveBox = h("input", { type: "checkbox", checked: !memory.isPaused, onchange });
  /** The state of the search for older calls. @type {{isRunning: boolean, error?: unknown}} */
  let search = { isRunning: false };

  /** @returns {Promise<Listing>} */
  const load = async () => {
    const [page, isOneReplica] = await Promise.all([
      /** @type {Promise<CallPage>} */ (get(`calls?${params}`, signal)),
      hasReplicas(signal),
    ]);
    return { ...page, isOneReplica };
  };
  /** @param {Listing} listing @param {() => void} redraw */
  const draw = (listing, redraw) => {
    const { calls, next, damaged, isOneReplica } = listing;
    // A refresh would drop the older calls, so loading them turns live updates off.
    const loadOlder = async () => {
      if (search.isRunning) return;
      setLive(false);
      search = { isRunning: true };
      redraw();
      const error = await appendOlder(listing, params, signal).catch((error) => error);
      search = { isRunning: false, error };
      redraw();
    };
    if (next && calls.length < MIN_RESULTS && !search.error) queueMicrotask(loadOlder);
    const older = search.isRunning ? "Searching older records…" : "Older calls";
    const rows = calls.map((call) => ({ key: call.call, cells: cells(call, signal) }));
    return [
      isOneReplica && oneReplicaNote(),
      rows.length > 0 && table(HEADINGS, rows, "calls"),
      h(
        "div",
        { class: "buttons" },
        next && h("button", { type: "button", onclick: loadOlder }, older),
        !next &&
          !calls.length &&
          empty(params.size ? "No call matches these filters." : "No calls yet."),
        Boolean(search.error) && h("p", { role: "alert" }, errorMessage(search.error)),
        damaged > 0 && damageNote(damaged),
      ),
    ];
  };
  return [
    heading("Calls", h("label", { class: "check" }, liveBox, "Live")),
    filters(params),
    live(visit, load, draw, () => !memory.isPaused),
  ];
}

/** @param {Listing} listing @param {URLSearchParams} params @param {AbortSignal} signal */
async function appendOlder(listing, params, signal) {
  const wanted = listing.calls.length + MIN_RESULTS;
  while (listing.next && listing.calls.length < wanted) {
    const query = new URLSearchParams([...params, ["cursor", listing.next]]);
    /** @type {CallPage} */
    const page = await get(`calls?${query}`, signal);
    listing.calls.push(...page.calls);
    listing.next = page.next;
    listing.damaged += page.damaged;
  }
}

/** @param {number} lines */
function damageNote(lines) {
  const text = `${count(lines, "line")} of the log could not be read.`;
  return note(text, withCode(" Run `reachgate audit verify`."));
}

/** @param {Call} call @param {AbortSignal} signal */
function cells(call, signal) {
  const onclick = () => showRecord(call, signal);
  const attributes = { type: "button", class: "link", "data-key": call.call, onclick };
  const opener = h("button", attributes, nameOf(call));
  const isApproval = call.operator && call.method === "approve";
  return [
    h("time", { datetime: call.time, title: call.time }, formatTime(call.time)),
    callBadge(call),
    [chainOf(call), call.subject && h("small", {}, call.subject)],
    [opener, call.about && [" ", h("small", {}, names(call.about.split(" → ")))]],
    isApproval
      ? approvalLink(call, "Find the retry")
      : h("code", { class: "brief" }, argumentSummary(call.args)),
    resultText(call),
    taskLink(call),
  ];
}

/**
 * Opens the whole record. Its account needs the earlier hops, so that comes from the call's task.
 * @param {Call} call @param {AbortSignal} signal
 */
async function showRecord(call, signal) {
  const details = h("div", {}, callDetails(call));
  const close = h("button", { type: "button", onclick: () => box.close() }, "Close");
  const box = dialog(nameOf(call), details, h("div", { class: "buttons" }, close));
  if (!call.task || call.operator) return;
  try {
    const { calls } = await loadCalls({ task: call.task, near: call.cursor ?? null }, signal);
    const account = calls.find((other) => other.call === call.call)?.account ?? call.account;
    patch(details, h("div", {}, callDetails({ ...call, account })));
  } catch (error) {
    details.append(
      note("The grants of this call's chain could not be read. ", errorMessage(error)),
    );
  }
}
