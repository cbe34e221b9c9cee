// Remembers each entry of the browser's history, so that going back shows a page as it was left.

import { focusByKey } from "./dom.js";
import { keyOf } from "./patch.js";

/** A visit holds its page's data, so only the latest are kept. */
const MAX_VISITS = 20;
const SCROLLERS = ".table, .canvas, .timeline";

/**
 * @typedef {object} Visit
 * @property {Memory} memory
 * @property {{top: number, focus: string | null, scrollers: ScrollToOptions[]}} [position]
 */

/** @type {Map<number, Visit>} */
const visits = new Map();
/** @type {Visit | undefined} */
let current;

history.scrollRestoration = "manual";

/**
 * Notes the position in the page that is being left, and returns the visit that the history is now
 * at. Going to the same entry again starts it afresh.
 * @param {HTMLElement} main
 */
export function beginVisit(main) {
  if (current) current.position = positionIn(main);
  const id = history.state?.visit ?? Math.random();
  history.replaceState({ visit: id }, "");
  const known = visits.get(id);
  current = known && known !== current ? known : { memory: {} };
  visits.delete(id);
  visits.set(id, current);
  for (const old of [...visits.keys()].slice(0, -MAX_VISITS)) visits.delete(old);
  return current;
}

/** @param {HTMLElement} main @param {Visit} visit */
export function restorePosition(main, { position }) {
  if (position?.focus) focusByKey(main, position.focus);
  main.querySelectorAll(SCROLLERS).forEach((scroller, index) => {
    scroller.scrollTo(position?.scrollers[index]);
  });
  scrollTo({ top: position?.top ?? 0 });
}

export function forgetVisits() {
  visits.clear();
  current = undefined;
}

/** @param {HTMLElement} main */
function positionIn(main) {
  const focused = main.querySelector(":focus");
  const scrollers = [...main.querySelectorAll(SCROLLERS)];
  return {
    top: scrollY,
    focus: focused && keyOf(focused),
    scrollers: scrollers.map(({ scrollLeft, scrollTop }) => ({ left: scrollLeft, top: scrollTop })),
  };
}
