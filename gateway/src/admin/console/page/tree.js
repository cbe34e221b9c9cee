// Draws the calls of a task as a tree, with a bar on a timeline beside each call.

import { callBadge, callerOf, nameOf, resultText, tone } from "./call.js";
import { h, names } from "./dom.js";
import { duration } from "./format.js";

/**
 * Orders the calls depth first, so that each follows its parent. A call whose parent is missing
 * becomes a root.
 * @param {Call[]} calls Sorted by time.
 */
export function inTreeOrder(calls) {
  const known = new Set(calls.map(({ call }) => call));
  /** @type {Map<string | null, Call[]>} */
  const children = new Map();
  for (const call of calls) {
    const parent = call.parent && known.has(call.parent) ? call.parent : null;
    children.set(parent, [...(children.get(parent) ?? []), call]);
  }
  /** @param {string | null} parent @param {number} depth @returns {{call: Call, depth: number}[]} */
  const descendants = (parent, depth) =>
    (children.get(parent) ?? []).flatMap((call) => [
      { call, depth },
      ...descendants(call.call, depth + 1),
    ]);
  return descendants(null, 0);
}

/** @param {Call} call @param {number} depth */
export function branch(call, depth) {
  const content = call.operator
    ? [call.operator, ": ", h("b", {}, call.method)]
    : names([callerOf(call), h("b", {}, nameOf(call))]);
  const label = h("span", { class: depth ? "branch child" : "branch" }, h("span", {}, content));
  label.style.setProperty("--depth", String(depth));
  return label;
}

/**
 * Draws the timeline. The rows are radio buttons, so the arrow keys move among them.
 * @param {Call[]} calls Sorted by time.
 * @param {number} step The index of the selected call. The later ones are dimmed.
 * @param {(step: number) => void} onChosen
 */
export function timeline(calls, step, onChosen) {
  const startOf = (/** @type {Call} */ call) => Date.parse(call.time);
  const start = startOf(calls[0]);
  const span = Math.max(1, ...calls.map((call) => startOf(call) + (call.duration_ms ?? 0) - start));
  const rows = inTreeOrder(calls).map(({ call, depth }) => {
    const bar = h("span", { class: `bar ${tone(call)}` });
    bar.style.setProperty("--start", String((startOf(call) - start) / span));
    bar.style.setProperty("--length", String((call.duration_ms ?? 0) / span));
    const index = calls.indexOf(call);
    const onchange = () => onChosen(index);
    const radio = h("input", { type: "radio", name: "step", checked: index === step, onchange });
    const result = h("span", { class: "result" }, resultText(call));
    const cells = [
      branch(call, depth),
      callBadge(call),
      result,
      h("span", { class: "track" }, bar),
    ];
    const attributes = { class: index > step ? "step later" : "step", "data-row": call.call };
    return h("label", attributes, radio, cells);
  });
  const ticks = [0, span].map((ms) => h("span", {}, duration(ms)));
  const axis = h(
    "div",
    { class: "step ticks", "aria-hidden": "true" },
    h("span", { class: "axis" }, ticks),
  );
  const attributes = { class: "timeline", role: "radiogroup", "aria-label": "Steps" };
  return h("div", attributes, axis, rows);
}

/** Scrolls the timeline, and not the page, until the selected step is in it. */
export function revealSelectedStep() {
  const step = document.querySelector(".step:has(:checked)");
  if (!step?.parentElement) return;
  const [inner, outer] = [step.getBoundingClientRect(), step.parentElement.getBoundingClientRect()];
  const top = Math.min(0, inner.top - outer.top) + Math.max(0, inner.bottom - outer.bottom);
  step.parentElement.scrollBy({ top });
}
