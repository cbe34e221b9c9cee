// The form that filters the Calls page.

import { field, h, isNarrow, select } from "./dom.js";
import { completeTime } from "./format.js";
import { href, navigateTo } from "./routes.js";

/**
 * A record is either a decision on a call or an action, so one list offers both.
 * @type {[string, string][]}
 */
const KINDS = [
  ["decision=deny,would_deny", "refused"],
  ["decision=hold", "held"],
  ["decision=allow", "allowed"],
  ["action=any", "all actions"],
  ["action=approve", "approvals"],
  ["action=deny", "denials"],
  ["action=block,unblock", "blocks"],
  ["action=clear", "cleared writes"],
];
/** @type {[string, string][]} */
const OUTCOMES = [
  ["succeeded", "succeeded"],
  ["failed", "failed"],
  ["unknown", "unknown"],
  ["not_dispatched", "not sent"],
];
/** The filters that only links set. Each has a field while it is set. */
const LINKED = { caller: "Caller", callee: "Callee", code: "Code", approval: "Approval" };

/** @param {URLSearchParams} params */
export function filters(params) {
  /** @param {string} label @param {string} name @param {string} [placeholder] */
  const text = (label, name, placeholder) => {
    const attributes = { name, placeholder, value: params.get(name), "data-key": name };
    return field(label, h("input", { ...attributes, spellcheck: "false", autocapitalize: "none" }));
  };
  /**
   * @param {string} label @param {string} name @param {[string, string][]} options
   * @param {string | null} chosen
   */
  const choice = (label, name, options, chosen) => {
    const control = select(name, [["", "any"], ...options], chosen);
    control.dataset.key = name;
    return field(label, control);
  };
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    navigateTo(href("calls", parametersOf(form)));
  };
  const kind = ["decision", "action"].find((name) => params.has(name));
  const checked = params.get("housekeeping") === "true";
  const housekeeping = { type: "checkbox", name: "housekeeping", value: "true", checked };
  const form = h(
    "form",
    { class: "filters", "aria-label": "Filters", onsubmit },
    choice("Decision or action", "kind", KINDS, kind ? `${kind}=${params.get(kind)}` : null),
    choice("Outcome", "outcome", OUTCOMES, params.get("outcome")),
    text("Agent", "agent"),
    Object.entries(LINKED).map(([name, label]) => params.has(name) && text(label, name)),
    text("Capability", "capability", "orders/*"),
    text("End user", "subject"),
    text("Task", "task"),
    text("Since", "since", "90m or 09:30"),
    text("Until", "until", "2026-12-25 09:30"),
    h("label", { class: "check" }, h("input", housekeeping), "Housekeeping"),
    h("button", { class: "primary", "data-key": "filter" }, "Filter"),
    params.size > 0 && h("a", { href: href("calls") }, "Clear filters"),
  );
  const summary = h("summary", {}, params.size ? `Filters (${params.size} set)` : "Filters");
  return h("details", { class: "folded-if-narrow", open: !isNarrow() }, summary, form);
}

/** @param {HTMLFormElement} form @returns {Record<string, string>} */
function parametersOf(form) {
  const entries = [...new FormData(form)].map(([name, value]) => {
    const text = String(value).trim();
    if (name === "kind") return text.split("=");
    return [name, name === "since" || name === "until" ? completeTime(text) : text];
  });
  return Object.fromEntries(entries);
}
