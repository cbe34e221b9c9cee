// Helpers that build elements. A string only ever becomes a text node or an attribute's value, so
// it is never parsed as markup.

import { escapeHidden } from "./format.js";

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Attributes} attributes @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/**
 * @template {keyof SVGElementTagNameMap} Tag
 * @param {Tag} tag @param {Attributes} attributes @param {Child[]} children
 */
export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * @template {Element} E
 * @param {E} element @param {Attributes} attributes @param {Child[]} children
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, String(value));
  }
  element.append(...nodes(children));
  return element;
}

/** @param {Child} child @returns {(Node | string)[]} */
function nodes(child) {
  if (Array.isArray(child)) return child.flatMap(nodes);
  if (child === false || child == null) return [];
  return [child instanceof Node ? child : escapeHidden(String(child))];
}

/**
 * Replaces the children of `container`. If one of them had the focus, the new element with the same
 * `data-key` or `href` gets it.
 * @param {Element} container @param {Child[]} children
 */
export function replace(container, ...children) {
  const keyOf = (/** @type {Element} */ it) =>
    it.getAttribute("data-key") ?? it.getAttribute("href");
  const focused = document.activeElement;
  const key = focused && container.contains(focused) && keyOf(focused);
  container.replaceChildren(...nodes(children));
  if (!key) return;
  const replacement = [...container.querySelectorAll("[data-key], [href]")].find(
    (e) => keyOf(e) === key,
  );
  if (replacement instanceof HTMLElement || replacement instanceof SVGElement)
    replacement.focus({ preventScroll: true });
}

/** @param {string[]} headings @param {Child[][]} rows @param {string} [kind] */
export function table(headings, rows, kind) {
  const row = (/** @type {Child[]} */ cells) => h("tr", {}, ...cells.map((c) => h("td", {}, c)));
  const head = h("tr", {}, ...headings.map((text) => h("th", { scope: "col" }, text)));
  const body = h("tbody", {}, rows.map(row));
  return h("div", { class: "table" }, h("table", { class: kind }, h("thead", {}, head), body));
}

/** Lists terms and values, and omits terms with no value. @param {[string, Child][]} pairs */
export function definitionList(pairs) {
  const known = pairs.filter(([, value]) => nodes(value).some((node) => node !== ""));
  const items = known.map(([term, value]) => [h("dt", {}, term), h("dd", {}, value)]);
  return h("dl", { class: "definitions" }, items);
}

/** @param {"good" | "bad" | "warn" | "plain"} tone @param {Child} text */
export const badge = (tone, text) => h("span", { class: `badge ${tone}` }, text);

/** @param {Child[]} text */
export const note = (...text) => h("p", { class: "note" }, text);

/** @param {Child[]} text */
export const empty = (...text) => h("p", { class: "empty" }, text);

/** @param {string} label @param {Element} control */
export const field = (label, control) => h("label", { class: "field" }, label, control);

/** @param {string} name @param {[string, string][]} options @param {string | null} [chosen] */
export function select(name, options, chosen) {
  const known = !chosen || options.some(([value]) => value === chosen);
  const all = known ? options : [...options, [chosen, chosen]];
  const items = all.map(([value, text]) =>
    h("option", { value, selected: value === chosen }, text),
  );
  return h("select", { name }, items);
}

/** @param {string} title @param {Child[]} tools */
export function heading(title, ...tools) {
  return h("div", { class: "heading" }, h("h1", { tabindex: -1 }, title), tools);
}

/** Shows a modal dialog until it is closed. @param {string} title @param {Child[]} content */
export function dialog(title, ...content) {
  const box = h("dialog", { "aria-label": title }, h("h2", {}, title), content);
  box.addEventListener("close", () => box.remove());
  document.body.append(box);
  box.showModal();
  return box;
}
