// The Calls page: the audit log, newest first, with filters.

import { get } from "./api.js";
import {
  argumentSummary,
  callBadge,
  callDetails,
  chainOf,
  resultText,
  targetOf,
  taskLink,
  withCode,
} from "./call.js";
import { dialog, empty, field, h, heading, note, replace, select, table } from "./dom.js";
import { count, errorText, formatTime } from "./format.js";
import { live } from "./live.js";
import { href, navigateTo } from "./routes.js";

/** A search keeps reading older records until it has found this many calls. */
const MIN_RESULTS = 25;

/** @param {ViewContext} visit */
export function callsView({ params, signal }) {
  const isLive = h("input", { type: "checkbox", checked: true });
  const load = () => /** @type {Promise<CallPage>} */ (get(`calls?${params}`, signal));
  const draw = (/** @type {CallPage} */ page) => listing(page, params, signal, isLive);
  return [
    heading("Calls", h("label", { class: "check" }, isLive, "Live")),
    filters(params),
    live(signal, load, draw, () => isLive.checked),
  ];
}

/** @param {URLSearchParams} params */
function filters(params) {
  /** @param {string} label @param {string} name @param {string} [placeholder] */
  const text = (label, name, placeholder) => {
    const attributes = { name, placeholder, value: params.get(name), "data-key": name };
    return field(label, h("input", { ...attributes, spellcheck: "false" }));
  };
  /** @param {string} label @param {string} name @param {[string, string][]} options */
  const choice = (label, name, options) => {
    const control = select(name, [["", "any"], ...options], params.get(name));
    control.dataset.key = name;
    return field(label, control);
  };
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    const entries = [...new FormData(form)].map(([name, value]) => [name, String(value).trim()]);
    navigateTo(href("calls", Object.fromEntries(entries)));
  };
  const checked = params.get("housekeeping") === "true";
  const housekeeping = h("input", {
    type: "checkbox",
    name: "housekeeping",
    value: "true",
    checked,
  });
  const form = h(
    "form",
    { class: "filters", "aria-label": "Filters", onsubmit },
    choice("Decision", "decision", [
      ["deny,would_deny", "refused"],
      ["hold", "held"],
      ["allow", "allowed"],
    ]),
    choice("Outcome", "outcome", [
      ["succeeded", "succeeded"],
      ["failed", "failed"],
      ["unknown", "unknown"],
      ["not_dispatched", "not sent"],
    ]),
    text("Agent", "agent"),
    params.has("caller") && text("Caller", "caller"),
    params.has("callee") && text("Callee", "callee"),
    text("Capability", "capability", "orders/*"),
    text("End user", "subject"),
    text("Task", "task"),
    text("Since", "since", "90m"),
    text("Until", "until", "2026-12-25T09:30"),
    h("label", { class: "check" }, housekeeping, "Handshakes and lists"),
    h("button", { class: "primary", "data-key": "filter" }, "Filter"),
    params.size > 0 && h("a", { href: href("calls") }, "Clear"),
  );
  return form;
}

/**
 * Shows the first page of calls, and loads older pages on request. Loading an older page turns
 * live updates off.
 * @param {CallPage} first @param {URLSearchParams} params @param {AbortSignal} signal
 * @param {HTMLInputElement} isLive
 */
function listing(first, params, signal, isLive) {
  let { calls, next, damaged } = first;
  const [list, footer] = [h("div"), h("div", { class: "buttons" })];
  const show = () => {
    const headings = ["Time (UTC)", "Decision", "Chain", "Target", "Arguments", "Result", "Task"];
    replace(list, calls.length > 0 && table(headings, calls.map(row), "calls"));
    replace(
      footer,
      next &&
        h("button", { type: "button", "data-key": "older", onclick: loadOlder }, "Older calls"),
      !next &&
        !calls.length &&
        empty(params.size ? "No call matches these filters." : "No calls yet."),
      damaged > 0 &&
        note(
          withCode(
            `${count(damaged, "line")} of the log could not be read. Run \`reachgate audit verify\`.`,
          ),
        ),
    );
  };
  const loadOlder = async () => {
    isLive.checked = false;
    const wanted = calls.length + MIN_RESULTS;
    replace(footer, h("p", { class: "note", role: "status" }, "Searching older records…"));
    try {
      while (next && calls.length < wanted) {
        const query = new URLSearchParams([...params, ["cursor", next]]);
        /** @type {CallPage} */
        const page = await get(`calls?${query}`, signal);
        [calls, next, damaged] = [[...calls, ...page.calls], page.next, damaged + page.damaged];
      }
      show();
      if (document.activeElement === document.body) footer.querySelector("button")?.focus();
    } catch (error) {
      show();
      footer.append(note(errorText(error)));
    }
  };
  show();
  if (next && calls.length < MIN_RESULTS) loadOlder();
  return [list, footer];
}

/** @param {Call} call */
function row(call) {
  const onclick = () => {
    const close = h("button", { type: "button", onclick: () => box.close() }, "Close");
    const box = dialog(targetOf(call), callDetails(call), h("div", { class: "buttons" }, close));
  };
  return [
    h("time", { datetime: call.time, title: call.time }, formatTime(call.time)),
    callBadge(call),
    [chainOf(call), call.subject && h("small", {}, call.subject)],
    h("button", { type: "button", class: "link", "data-key": call.call, onclick }, targetOf(call)),
    h("code", { class: "brief" }, argumentSummary(call.args)),
    resultText(call),
    taskLink(call),
  ];
}
