// The Task page: plays back the calls of one task, step by step.

import { answerPanel } from "./answer.js";
import { callDetails, nameOf } from "./call.js";
import { empty, h, heading, note, withCode } from "./dom.js";
import { count, formatTime } from "./format.js";
import { live } from "./live.js";
import { gatheredFrom, missingReplicasWarning } from "./replicas.js";
import { setParameter } from "./routes.js";
import { loadTask, MAX_CALLS } from "./task-data.js";
import { revealSelectedStep, timeline } from "./tree.js";

const STEP_MS = 900;

/** @typedef {import("./task-data.js").Task} Task */
/**
 * The selected call, and the timer that advances to the next one during playback.
 * @typedef {{call: string | null, timer: number}} Playback
 */

/** @param {ViewContext} visit */
export function taskView(visit) {
  const { argument: task, params, signal, memory } = visit;
  const missing = () => empty("The audit log has no such task. Reload the page to look again.");
  if (!task) return [heading("Task"), missing()];
  const search = { task, near: params.get("near") };
  /** @type {Playback} */
  const playback = { call: params.get("call"), timer: 0 };
  signal.addEventListener("abort", () => clearInterval(playback.timer));
  let [isArriving, isMissing] = [!memory.loaded, false];
  /** @param {Task} found @param {() => void} redraw */
  const draw = (found, redraw) => {
    // Looking for a task that is not there reads the whole log, so that is done only once.
    isMissing = !found.calls.length && found.answered === found.replicas;
    if (isArriving) queueMicrotask(() => revealStep(params.has("call")));
    isArriving = false;
    return [
      missingReplicasWarning(found),
      found.calls.length ? [summary(found), player(found, playback, redraw)] : missing(),
    ];
  };
  const load = () => loadTask(search, playback.call, signal);
  return [heading(`Task ${task}`), live(visit, load, draw, () => !playback.timer && !isMissing)];
}

/**
 * Brings the selected step into view. On a narrow screen its details are below the timeline.
 * @param {boolean} wasLinked Whether the address named the step.
 */
function revealStep(wasLinked) {
  revealSelectedStep();
  const detail = document.querySelector(".detail");
  if (wasLinked && detail && detail.getBoundingClientRect().top > innerHeight / 2)
    detail.scrollIntoView();
}

/** @param {Task} task @param {Playback} playback @param {() => void} redraw */
function player({ calls, approvals }, playback, redraw) {
  const last = calls.length - 1;
  const chosen = calls.findIndex(({ call }) => call === playback.call);
  const firstStopped = calls.findIndex(({ decision }) => decision !== "allow");
  const step = chosen >= 0 ? chosen : Math.max(0, firstStopped);
  const isAbsent = playback.call !== null && chosen < 0;
  playback.call ??= calls[step].call;

  const show = (/** @type {number} */ wanted) => {
    playback.call = calls[Math.min(last, Math.max(0, wanted))].call;
    setParameter("call", playback.call);
    redraw();
    revealSelectedStep();
  };
  const jump = (/** @type {number} */ wanted) => {
    clearInterval(playback.timer);
    playback.timer = 0;
    show(wanted);
  };
  const toggle = () => {
    if (playback.timer) return jump(step);
    let at = step === last ? 0 : step;
    playback.timer = setInterval(() => (++at < last ? show : jump)(at), STEP_MS);
    show(at);
  };
  /** @param {string} text @param {() => void} onclick */
  const button = (text, onclick) => h("button", { type: "button", onclick }, text);
  const controls = h(
    "div",
    { class: "buttons" },
    button(playback.timer ? "Pause" : "Play", toggle),
    button("First", () => jump(0)),
    button("Back", () => jump(step - 1)),
    button("Next", () => jump(step + 1)),
    h("output", {}, `Step ${step + 1} of ${calls.length}`),
  );
  return [
    isAbsent && h("p", { class: "warning" }, `The call ${playback.call} is not among these calls.`),
    h(
      "div",
      { class: "split" },
      h("section", { class: "card" }, controls, timeline(calls, step, jump)),
      detail(calls[step], approvals),
    ),
  ];
}

/** @param {Call} call @param {Task["approvals"]} approvals */
function detail(call, approvals) {
  const isCut = !call.cursor && JSON.stringify(call.args).includes("…");
  return h(
    "section",
    { class: "card detail", "data-key": `detail ${call.call}` },
    h("h2", {}, nameOf(call)),
    call.decision === "hold" && call.approval && answer(approvals[call.approval], call),
    callDetails(call),
    isCut && note("Long arguments are cut here. The replica that served this call has them whole."),
  );
}

/** @param {Approval | null | undefined} approval @param {Call} call */
function answer(approval, call) {
  if (approval?.call === call.call) return answerPanel(approval);
  if (approval) {
    // The request describes the first such call, whose values may have come from elsewhere.
    const where_from = [...approval.cut_values, ...(call.where_from ?? [])];
    return answerPanel({ ...approval, sources: call.sources ?? [], where_from });
  }
  return approval === null
    ? note("This call no longer waits for an answer. Its approval has been used, or has expired.")
    : note("Asking the gateway whether this call still waits for an answer…");
}

/** @param {Task} task */
function summary(task) {
  const { calls } = task;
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
    gatheredFrom(task),
    calls.length >= MAX_CALLS &&
      withCode(" There may be more calls. `reachgate audit task` prints them all."),
  );
}
