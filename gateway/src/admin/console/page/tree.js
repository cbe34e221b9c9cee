// The calls of a task as a tree, each beside its bar on a timeline.

import { callerOf, endingOf, targetOf, tone, verdict } from "./call.js";
import { h } from "./dom.js";
import { duration } from "./format.js";

/**
 * Each call after its parent. One whose parent is not among them starts a tree of its own.
 * @param {Call[]} calls In order of time.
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
  const below = (parent, depth) =>
    (children.get(parent) ?? []).flatMap((call) => [
      { call, depth },
      ...below(call.call, depth + 1),
    ]);
  return below(null, 0);
}

/** The calls that led to `call`, the first one first. @param {Call} call @param {Call[]} calls @returns {Call[]} */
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
  const words = [callerOf(call), call.operator ? ": " : " → ", h("b", {}, targetOf(call))];
  const label = h("span", { class: depth ? "branch child" : "branch" }, h("span", {}, words));
  label.style.setProperty("--depth", String(depth));
  return label;
}

/**
 * The rows are radio buttons, so the arrow keys move among them.
 * @param {Call[]} calls In order of time. @param {(call: Call) => void} onChosen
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
    const ending = h("span", { class: "ending" }, endingOf(call));
    const cells = [branch(call, depth), verdict(call), ending, h("span", { class: "track" }, bar)];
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
    /** Marks the step, and dims what had not happened by then. @param {number} step */
    show(step) {
      const later = new Set(calls.slice(step + 1));
      for (const { call, radio, row } of rows) {
        radio.checked = call === calls[step];
        row.classList.toggle("later", later.has(call));
      }
    },
  };
}
