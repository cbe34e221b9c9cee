// Keeps a part of the page up to date by polling the admin API, and says when it is not.

import { empty, errorMessage, h } from "./dom.js";
import { formatTime } from "./format.js";
import { freshness, notice } from "./notices.js";
import { patch } from "./patch.js";

const [MIN_PAUSE_MS, MAX_PAUSE_MS] = [2000, 5000];
/** A page counts as stale once a refresh has taken this long. */
const SLOW_MS = 5000;

/**
 * Runs `work` now, after every action, and at intervals while the tab is visible.
 * @param {AbortSignal} signal @param {(followsAction: boolean) => Promise<void>} work
 */
export async function poll(signal, work) {
  let wake = () => {};
  let [isFirst, hasActed] = [true, false];
  const onAction = () => {
    hasActed = true;
    wake();
  };
  addEventListener("action-sent", onAction, { signal });
  document.addEventListener("visibilitychange", () => wake(), { signal });
  while (!signal.aborted) {
    const [started, followsAction] = [performance.now(), hasActed];
    hasActed = false;
    if (isFirst || followsAction || !document.hidden) await work(followsAction);
    isFirst = false;
    // Poll less often when responses are slow, so that the console does not slow down the gateway.
    const pause = Math.min(
      MAX_PAUSE_MS,
      Math.max(MIN_PAUSE_MS, 10 * (performance.now() - started)),
    );
    await new Promise((resolve) => {
      wake = () => resolve(undefined);
      setTimeout(wake, hasActed ? 0 : pause);
    });
  }
}

/**
 * Returns an element that shows the data from `load`, and is patched when that data changes. A
 * view whose own state has changed calls `redraw`.
 * @template T
 * @param {ViewContext} visit @param {() => Promise<T>} load
 * @param {(data: T, redraw: () => void) => Child} draw @param {() => boolean} [shouldPoll]
 */
export function live({ signal, memory }, load, draw, shouldPoll = () => true) {
  const body = h("div", {}, empty("Loading…"));
  let shown = /** @type {Loaded<T> | undefined} */ (memory.loaded);
  let isStale = false;
  const render = (/** @type {Loaded<T>} */ { data }) => h("div", {}, draw(data, redraw));
  const redraw = () => shown && show(shown);
  const say = (/** @type {Child} */ content) => {
    if (!signal.aborted) patch(freshness, h("div", {}, content));
  };
  const sayStale = (/** @type {Child} */ why) => {
    isStale = true;
    const age = shown && ` This page is out of date. It is from ${formatTime(shown.time)} UTC.`;
    say(notice("bad", [why, age]));
  };
  /** @param {Loaded<T>} loaded */
  const show = (loaded, content = render(loaded)) => {
    const hadFocus = body.contains(document.activeElement);
    shown = memory.loaded = loaded;
    patch(body, content);
    if (hadFocus && !body.contains(document.activeElement)) focusHeading();
  };
  /** @param {Loaded<T>} loaded @param {boolean} mayMoveRows */
  const offer = (loaded, mayMoveRows) => {
    const isSame = JSON.stringify(loaded.data) === JSON.stringify(shown?.data);
    if (shown && isSame) {
      shown.time = loaded.time;
      return say(null);
    }
    const content = render(loaded);
    if (mayMoveRows || !movesRows(body, content) || !isInUse(body)) {
      show(loaded, content);
      return say(null);
    }
    const onclick = () => {
      offer(loaded, true);
      focusHeading();
    };
    const button = h("button", { type: "button", class: "primary", onclick }, "Update");
    say(notice("plain", "This list has changed.", button));
  };
  const refresh = async (/** @type {boolean} */ followsAction) => {
    const isWanted = () => !signal.aborted && (!shown || followsAction || shouldPoll());
    if (!isWanted()) return;
    const time = new Date().toISOString();
    const slow = setTimeout(() => isStale || sayStale("The gateway is slow to answer."), SLOW_MS);
    try {
      const data = await load();
      isStale = false;
      if (isWanted()) offer({ data, time }, followsAction);
      else say(null);
    } catch (error) {
      if (shown) sayStale(errorMessage(error));
      else {
        patch(body, h("div", {}, h("p", { role: "alert" }, errorMessage(error))));
        say(null);
      }
    } finally {
      clearTimeout(slow);
    }
  };
  signal.addEventListener("abort", () => freshness.replaceChildren());
  redraw();
  poll(signal, refresh);
  return body;
}

const focusHeading = () => document.querySelector("h1")?.focus({ preventScroll: true });

/** Whether another row would take the place of one that is shown. */
function movesRows(/** @type {Element} */ shown, /** @type {Element} */ wanted) {
  const [before, after] = [shown, wanted].map((list) =>
    [...list.querySelectorAll("[data-row]")].map((row) => row.getAttribute("data-row")),
  );
  return before.some((key, index) => index < after.length && key !== after[index]);
}

/**
 * Whether the operator may be reading a row, or about to press one. On a touch screen nothing
 * shows where a finger is about to land, so the answer there is always yes.
 * @param {Element} list
 */
function isInUse(list) {
  return (
    matchMedia("(hover: none)").matches ||
    document.querySelector("dialog, [data-row]:hover, [data-row] :focus-visible") !== null ||
    (list.querySelector("[data-row]")?.getBoundingClientRect().top ?? 0) < 0
  );
}
