// Draws the calls of a task as a tree, with a bar on a timeline beside each call.

import { callBadge, callerOf, resultText, targetOf, tone } from "./call.js";
import { h } from "./dom.js";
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

/**
 * The calls that led to `call`, oldest first.
 * @param {Call} call @param {Call[]} calls @returns {Call[]}
 */
export function ancestors(call, calls) {
  const parent = calls.find((other) => other.call === call.parent);
  return parent
    ? [
        ...ancestors(
          parent,
          calls.filter((other) => other !== parent),
        ),
        parent,
      ]
    : [];
}

/** @param {Call} call @param {number} depth */
export function branch(call, depth) {
  const content = [callerOf(call), call.operator ? ": " : " → ", h("b", {}, targetOf(call))];
  const label = h("span", { class: depth ? "branch child" : "branch" }, h("span", {}, content));
  label.style.setProperty("--depth", String(depth));
  return label;
}

/**
 * Draws the timeline. The rows are radio buttons, so the arrow keys move among them.
 * @param {Call[]} calls Sorted by time. @param {(call: Call) => void} onChosen
 */
export function timeline(calls, onChosen) {
  const startOf = (/** @type {Call} */ call) => Date.parse(call.time);
  const start = startOf(calls[0]);
  const span = Math.max(1, ...calls.map((call) => startOf(call) + (call.duration_ms ?? 0) - start));
  const rows = inTreeOrder(calls).map(({ call, depth }) => {
    const bar = h("span", { class: `bar ${tone(call)}` });
    bar.style.setProperty("--start", String((startOf(call) - start) / span));
    bar.style.setProperty("--length", String((call.duration_ms ?? 0) / span));
    const onchange = () => onChosen(call);
    const radio = h("input", { type: "radio", name: "step", "data-key": call.call, onchange });
    const result = h("span", { class: "result" }, resultText(call));
    const cells = [
      branch(call, depth),
      callBadge(call),
      result,
      h("span", { class: "track" }, bar),
    ];
    return { call, radio, row: h("label", { class: "step" }, radio, cells) };
  });
  const ticks = [0, span / 2, span].map((ms) => h("span", {}, duration(ms)));
  const axis = h(
    "div",
    { class: "step", "aria-hidden": "true" },
    h("span", { class: "axis" }, ticks),
  );
  const attributes = { class: "timeline", role: "radiogroup", "aria-label": "Steps" };
  return {
    element: h("div", attributes, axis, ...rows.map(({ row }) => row)),
    /** Selects the call at `step`, and dims the calls that came later. @param {number} step */
    show(step) {
      const later = new Set(calls.slice(step + 1));
      for (const { call, radio, row } of rows) {
        radio.checked = call === calls[step];
        row.classList.toggle("later", later.has(call));
      }
    },
  };
}
