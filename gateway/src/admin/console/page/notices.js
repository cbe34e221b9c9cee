// The notices at the bottom of the window. They lie over the page, so showing one moves nothing.

import { h } from "./dom.js";

const results = h("div", { "aria-live": "polite" });

/** Holds what the current page has to say about how up to date it is. */
export const freshness = h("div", { "aria-live": "polite" });

export const notices = h(
  "aside",
  { class: "notices", "aria-label": "Notices" },
  results,
  freshness,
);

/** @param {"good" | "warn" | "bad" | "plain"} tone @param {Child} text @param {Child} [button] */
export const notice = (tone, text, button) =>
  h("div", { class: `notice ${tone}` }, h("p", {}, text), button);

/**
 * Reports on an action. The notice of a failure stays until the operator dismisses it.
 * @param {"good" | "warn" | "bad"} tone @param {Child} text
 */
export function announce(tone, text) {
  dismissSuccesses();
  const dismiss = h("button", { type: "button", onclick: () => shown.remove() }, "Dismiss");
  const shown = notice(tone, text, dismiss);
  results.append(shown);
  return shown;
}

export function dismissSuccesses() {
  for (const shown of results.querySelectorAll(".good")) shown.remove();
}

export const dismissAll = () => results.replaceChildren();
