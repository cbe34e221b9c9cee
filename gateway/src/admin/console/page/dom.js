// Helpers that build elements. A string only ever becomes a text node or an attribute's value, so
// it is never parsed as markup.

import { errorText, escapeHidden } from "./format.js";
import { keyOf } from "./patch.js";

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
    // A handler is a property and not a listener, so that `patch` can copy it.
    if (typeof value === "function") Object.assign(element, { [name]: value });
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
  const focused = container.querySelector(":focus");
  const key = focused && keyOf(focused);
  container.replaceChildren(...nodes(children));
  if (key) focusByKey(container, key);
}

/** @param {Element} container @param {string} key */
export function focusByKey(container, key) {
  const found = [...container.querySelectorAll("[data-key], [href]")].find((e) => keyOf(e) === key);
  if (found instanceof HTMLElement || found instanceof SVGElement)
    found.focus({ preventScroll: true });
}

/** Whether the style sheet's layout for narrow screens applies. */
export const isNarrow = () => matchMedia("(max-width: 760px)").matches;

/**
 * On a narrow screen each row becomes a card, and each cell is labelled with its heading.
 * @param {string[]} headings @param {{key: string, cells: Child[]}[]} rows @param {string} [kind]
 */
export function table(headings, rows, kind) {
  const head = h("tr", {}, ...headings.map((text) => h("th", { scope: "col" }, text)));
  const body = rows.map(({ key, cells }) => {
    const labelled = cells.map((cell, index) => h("td", { "data-label": headings[index] }, cell));
    return h("tr", { "data-row": key }, labelled);
  });
  const parts = [h("thead", {}, head), h("tbody", {}, body)];
  return h("div", { class: "table" }, h("table", { class: kind }, parts));
}

/** Turns the names that a message puts in backticks into `<code>`. @param {string | null} text */
export function withCode(text) {
  return text?.split(/`([^`]*)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));
}

/** @param {unknown} error */
export const errorMessage = (error) => withCode(errorText(error));

/** Joins names with arrows. A line breaks between them, and not inside one. @param {Child[]} list */
export const names = (list) =>
  list.map((name, index) => [index > 0 && " → ", h("span", { class: "name" }, name)]);

/** Lists terms and values, and omits terms with no value. @param {[string, Child][]} pairs */
export function definitionList(pairs) {
  const known = pairs.filter(([, value]) => nodes(value).some((node) => node !== ""));
  const items = known.map(([term, value]) => [
    h("dt", { "data-key": term }, term),
    h("dd", { "data-key": term }, value),
  ]);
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

/**
 * Shows a modal dialog until it is closed. The dialog itself takes the focus, because a control
 * that took it would scroll the first lines out of sight.
 * @param {string} title @param {Child[]} content
 */
export function dialog(title, ...content) {
  const box = h("dialog", { "aria-label": title, tabindex: -1 }, h("h2", {}, title), content);
  box.addEventListener("close", () => box.remove());
  document.body.append(box);
  box.showModal();
  box.focus();
  box.scrollTop = 0;
  return box;
}
