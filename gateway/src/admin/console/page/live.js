// Keeping a part of the page up to date.

import { empty, h, replace } from "./dom.js";
import { sentence } from "./format.js";

const INTERVAL_MS = 2000;

/**
 * Runs `work` now, after every order, and at intervals while the tab is seen and `isWanted`.
 * @param {AbortSignal} signal @param {() => Promise<void>} work
 */
export async function poll(signal, work, isWanted = () => true) {
  let wake = () => {};
  let isDue = true;
  const hurry = () => {
    isDue = true;
    wake();
  };
  addEventListener("ordered", hurry, { signal });
  while (!signal.aborted) {
    const started = performance.now();
    if (isDue || (!document.hidden && isWanted())) {
      isDue = false;
      await work();
    }
    // A slow answer is asked for less often, since the gateway has calls to serve.
    const pause = isDue ? 0 : Math.max(INTERVAL_MS, 10 * (performance.now() - started));
    await new Promise((resolve) => {
      wake = () => resolve(undefined);
      setTimeout(wake, pause);
    });
  }
}

/**
 * An element that shows what `load` gives, and is drawn again when that changes.
 * @template T
 * @param {AbortSignal} signal @param {() => Promise<T>} load @param {(data: T) => Child} draw
 * @param {() => boolean} [isWanted]
 */
export function live(signal, load, draw, isWanted) {
  const [problem, body] = [h("p", { role: "alert" }), h("div", {}, empty("Loading…"))];
  let shown = "";
  const refresh = async () => {
    try {
      const data = await load();
      const fingerprint = JSON.stringify(data);
      if (fingerprint !== shown) replace(body, draw(data));
      shown = fingerprint;
      replace(problem);
    } catch (error) {
      const text = `${sentence(error)}${shown && " What is shown may be out of date."}`;
      if (problem.textContent !== text) replace(problem, text);
      if (!shown) replace(body);
    }
  };
  // Selected text would be lost.
  const isSelecting = () => {
    const selection = getSelection();
    return Boolean(selection && !selection.isCollapsed && body.contains(selection.anchorNode));
  };
  poll(signal, refresh, () => !isSelecting() && (isWanted?.() ?? true));
  return h("div", {}, problem, body);
}
