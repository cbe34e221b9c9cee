// Keeps a part of the page up to date by polling the admin API.

import { empty, h, replace } from "./dom.js";
import { errorText } from "./format.js";

const INTERVAL_MS = 2000;

/**
 * Runs `work` now, after every operator action, and at intervals while the tab is visible and
 * `shouldPoll` returns true.
 * @param {AbortSignal} signal @param {() => Promise<void>} work
 */
export async function poll(signal, work, shouldPoll = () => true) {
  let wake = () => {};
  let isDue = true;
  const runNow = () => {
    isDue = true;
    wake();
  };
  addEventListener("action-sent", runNow, { signal });
  while (!signal.aborted) {
    const started = performance.now();
    if (isDue || (!document.hidden && shouldPoll())) {
      isDue = false;
      await work();
    }
    // Poll less often when responses are slow, so that the console does not slow down the gateway.
    const pause = isDue ? 0 : Math.max(INTERVAL_MS, 10 * (performance.now() - started));
    await new Promise((resolve) => {
      wake = () => resolve(undefined);
      setTimeout(wake, pause);
    });
  }
}

/**
 * Returns an element that shows the data from `load`, and is redrawn when that data changes.
 * @template T
 * @param {AbortSignal} signal @param {() => Promise<T>} load @param {(data: T) => Child} draw
 * @param {() => boolean} [shouldPoll]
 */
export function live(signal, load, draw, shouldPoll) {
  const [errorBox, body] = [h("p", { role: "alert" }), h("div", {}, empty("Loading…"))];
  let shown = "";
  const refresh = async () => {
    try {
      const data = await load();
      const fingerprint = JSON.stringify(data);
      if (fingerprint !== shown) replace(body, draw(data));
      shown = fingerprint;
      replace(errorBox);
    } catch (error) {
      const text = `${errorText(error)}${shown && " What is shown may be out of date."}`;
      if (errorBox.textContent !== text) replace(errorBox, text);
      if (!shown) replace(body);
    }
  };
  // Polling pauses while text is selected, because a redraw would clear the selection.
  const isSelecting = () => {
    const selection = getSelection();
    return Boolean(selection && !selection.isCollapsed && body.contains(selection.anchorNode));
  };
  poll(signal, refresh, () => !isSelecting() && (shouldPoll?.() ?? true));
  return h("div", {}, errorBox, body);
}
