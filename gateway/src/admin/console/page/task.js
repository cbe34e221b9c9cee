// The Task page: plays back the calls of one task, step by step.

import { ApiError, get } from "./api.js";
import { callDetails, targetOf, withCode } from "./call.js";
import { empty, h, heading, note, replace } from "./dom.js";
import { count, formatTime } from "./format.js";
import { live } from "./live.js";
import { ancestors, timeline } from "./tree.js";

const MAX_CALLS = 1000;
const STEP_MS = 900;

/** @param {ViewContext} visit */
export function taskView({ argument: task, params, signal }) {
  const search = { task, near: params.get("near"), notFound: false };
  /** The selected call, and the timer that advances to the next one during playback. */
  const playback = { call: params.get("call"), timer: 0 };
  signal.addEventListener("abort", () => clearInterval(playback.timer));
  const draw = (/** @type {Call[]} */ calls) =>
    calls.length ? player(calls, playback) : empty("This gateway's log has no such task.");
  const shouldPoll = () => !playback.timer && !search.notFound;
  return [heading(`Task ${task}`), live(signal, () => load(search, signal), draw, shouldPoll)];
}

/**
 * Loads the task's calls: the full records in this gateway's log, and the shortened ones that other
 * replicas have shared.
 * @param {{task: string, near: string | null, notFound: boolean}} search @param {AbortSignal} signal
 */
async function load(search, signal) {
  if (!search.task) return [];
  const [own, shared] = await Promise.all([
    ownCalls(search, signal),
    get(`tasks/${encodeURIComponent(search.task)}`, signal).catch((error) => {
      if (error instanceof ApiError && error.status === 404) return { calls: [] };
      throw error;
    }),
  ]);
  /** @type {Call[]} */
  const both = [...own.toReversed(), ...shared.calls];
  const unique = both.filter((one, index) => both.findIndex((c) => c.call === one.call) === index);
  search.notFound = unique.length === 0;
  return unique.sort((one, other) => Date.parse(one.time) - Date.parse(other.time));
}

/** @param {{task: string, near: string | null}} search @param {AbortSignal} signal */
async function ownCalls(search, signal) {
  /** @type {Call[]} */
  const calls = [];
  /** @type {Record<string, string> | null} */
  let start = search.near ? { near: search.near } : {};
  while (start) {
    const query = new URLSearchParams({ task: search.task, limit: `${MAX_CALLS}`, ...start });
    /** @type {CallPage} */
    const page = await get(`calls?${query}`, signal);
    // Remember where the task was found, so that the next refresh does not search for it again.
    if (!calls.length && "cursor" in start) search.near = page.calls[0]?.cursor ?? null;
    const lacksFirstCall = page.calls.length > 0 && page.calls.at(-1)?.parent !== null;
    calls.push(...page.calls);
    const needsMore = !calls.length || (lacksFirstCall && calls.length < MAX_CALLS);
    start = needsMore && page.next ? { cursor: page.next } : null;
  }
  return calls;
}

/** @param {Call[]} calls @param {{call: string | null, timer: number}} playback */
function player(calls, playback) {
  const last = calls.length - 1;
  const isNotAllowed = (/** @type {Call} */ call) => call.decision !== "allow";
  const chosen = calls.findIndex(({ call }) => call === playback.call);
  let step = chosen >= 0 ? chosen : Math.max(0, calls.findIndex(isNotAllowed));
  const [detail, position] = [h("section", { class: "card detail" }), h("output")];
  const tree = timeline(calls, (call) => jump(calls.indexOf(call)));

  const show = (/** @type {number} */ wanted) => {
    step = Math.min(last, Math.max(0, wanted));
    playback.call = calls[step].call;
    tree.show(step);
    replace(position, `Step ${step + 1} of ${calls.length}`);
    replace(
      detail,
      h("h2", {}, targetOf(calls[step])),
      callDetails(calls[step], ancestors(calls[step], calls)),
    );
  };
  const pause = () => {
    clearInterval(playback.timer);
    playback.timer = 0;
    replace(play, "Play");
  };
  const jump = (/** @type {number} */ wanted) => {
    pause();
    show(wanted);
  };
  const toggle = () => {
    if (playback.timer) return pause();
    show(step === last ? 0 : step);
    replace(play, "Pause");
    playback.timer = setInterval(() => (step + 1 < last ? show : jump)(step + 1), STEP_MS);
  };
  /** @param {string} text @param {() => void} onclick */
  const button = (text, onclick) =>
    h("button", { type: "button", "data-key": text, onclick }, text);
  const play = button("Play", toggle);
  play.classList.add("primary");
  jump(step);

  const controls = h(
    "div",
    { class: "buttons" },
    play,
    button("First", () => jump(0)),
    button("Back", () => jump(step - 1)),
    button("Next", () => jump(step + 1)),
    position,
  );
  return [
    summary(calls),
    h("div", { class: "split" }, h("section", { class: "card" }, controls, tree.element), detail),
  ];
}

/** @param {Call[]} calls */
function summary(calls) {
  const [{ chain, subject, time }] = calls;
  const agentCalls = calls.filter((call) => !call.operator);
  const countOf = (/** @type {string} */ decision, /** @type {string} */ label) => {
    const number = agentCalls.filter((call) => call.decision === decision).length;
    return number > 0 && `, ${number} ${label}`;
  };
  return note(
    `Started by ${chain[0] ?? "an unknown caller"}${subject ? ` for ${subject}` : ""}`,
    ` at ${formatTime(time)} UTC. ${count(agentCalls.length, "call")}`,
    [
      countOf("deny", "refused"),
      countOf("would_deny", "would be refused"),
      countOf("hold", "held"),
      ".",
    ],
    calls.length >= MAX_CALLS &&
      withCode(" There may be more calls. `reachgate audit task` prints them all."),
  );
}
