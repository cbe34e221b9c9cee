// Renders a call's arguments, with the values that matter most to a decision first. Values are shown
// as JSON, so that `"1"` and `1` differ and no value can pose as another argument.

import { badge, h, withCode } from "./dom.js";
import { count, shorten } from "./format.js";

/** A longer value is folded, so that it cannot push the others out of sight. */
const MAX_UNFOLDED = 200;

/** A list or an object with more members is folded whole. */
const MAX_PARTS = 50;

/** @typedef {{path: string, value: unknown, depth: number}} Part */

/** @param {Record<string, unknown>} args */
export function argumentSummary(args) {
  const pairs = Object.entries(args).map(([name, value]) => `${name}=${JSON.stringify(value)}`);
  return shorten(pairs.join(" "), 200);
}

/**
 * Lists the untrusted values, then the other guarded ones, then the rest, with the long ones last.
 * Each comes with what is known about its source.
 * @param {{args: Record<string, unknown>, sources?: Source[], where_from?: string[]}} call
 */
export function argumentList({ args, sources = [], where_from = [] }) {
  const isAbout = (/** @type {string} */ sentence, /** @type {Part} */ { path }) =>
    sentence.startsWith(`\`${path}\` `);
  const items = split(args, "", 0, sources).map((part) => {
    const own = sources.filter(({ arg }) => arg === part.path);
    const isUntrusted = own.some(({ untrusted_by }) => untrusted_by?.length);
    const sentences = where_from.filter((sentence) => isAbout(sentence, part));
    if (!sentences.length && own.length && own.every(({ seen }) => seen[0]?.in === "request"))
      sentences.push(`\`${part.path}\` was first seen in the origin's request`);
    const rank = isUntrusted ? 0 : own.length ? 1 : 2;
    return { ...part, isUntrusted, sentences, rank: 2 * rank + Number(isLong(part.value)) };
  });
  items.sort((one, other) => one.rank - other.rank || one.depth - other.depth);
  const unplaced = where_from.filter((sentence) => !items.some((it) => isAbout(sentence, it)));
  return [
    unplaced.map(sourceLine),
    items.map(({ path, value, isUntrusted, sentences }) =>
      h(
        "div",
        { class: isUntrusted ? "argument untrusted" : "argument", "data-key": path },
        isUntrusted && badge("bad", "untrusted"),
        assignment(path, value),
        sentences.map(sourceLine),
      ),
    ),
  ];
}

/**
 * Takes a value apart, as far as is needed to show each guarded value and each long one by itself.
 * @param {object} whole @param {string} prefix @param {number} depth @param {Source[]} sources
 * @returns {Part[]}
 */
function split(whole, prefix, depth, sources) {
  return Object.entries(whole).flatMap(([key, value]) => {
    const name = /^[\w-]+$/.test(key) ? key : JSON.stringify(key);
    const path = Array.isArray(whole) ? `${prefix}[${key}]` : `${prefix}${prefix && "."}${name}`;
    const hasParts =
      value instanceof Object && !JSON.isRawJSON?.(value) && Object.keys(value).length > 0;
    const holdsGuarded = () =>
      sources.some(({ arg }) => arg.startsWith(`${path}.`) || arg.startsWith(`${path}[`));
    return hasParts && (holdsGuarded() || (isLong(value) && Object.keys(value).length <= MAX_PARTS))
      ? split(value, path, depth + 1, sources)
      : [{ path, value, depth }];
  });
}

/** @param {unknown} value */
const isLong = (value) => JSON.stringify(value).length > MAX_UNFOLDED;

/** @param {string} path @param {unknown} value */
function assignment(path, value) {
  const json = JSON.stringify(value);
  const line = h("pre", {}, h("b", {}, path), ` = ${shorten(json, MAX_UNFOLDED)}`);
  if (!isLong(value)) return line;
  const length = [...(typeof value === "string" ? value : json)].length;
  const summary = h("summary", {}, `Show all ${count(length, "character")}`);
  return [line, h("details", {}, summary, h("pre", {}, JSON.stringify(value, null, 2)))];
}

/** @param {string} sentence */
const sourceLine = (sentence) => h("p", { class: "source" }, withCode(sentence));
