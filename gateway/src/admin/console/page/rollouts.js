// A candidate policy's differences, and the canaries.

import { get } from "./api.js";
import { decisionBadge, withCode } from "./call.js";
import { badge, empty, h, heading, note, table } from "./dom.js";
import { clock, count } from "./format.js";
import { live } from "./live.js";
import { orderButton } from "./order.js";

/** @type {Record<Canary["stage"], ["good" | "warn" | "bad", string]>} */
const STAGES = {
  running: ["good", "running"],
  paused: ["warn", "paused"],
  rolled_back: ["bad", "rolled back"],
};

/** @param {Visit} visit */
export function rolloutsView({ signal }) {
  /** @param {{candidate: Candidate | null, canaries: Canary[]}} rollouts */
  const draw = ({ candidate, canaries }) =>
    candidate || canaries.length
      ? [canaries.map(canaryCard), candidate && candidateCard(candidate)]
      : empty(withCode("No agent has a `canary`, and `serve` was given no `--candidate`."));
  return [heading("Rollouts"), live(signal, () => get("rollouts", signal), draw)];
}

/** @param {number} part @param {number} whole */
function share(part, whole) {
  return whole ? `${Math.round((100 * part) / whole)}%` : "";
}

/** @param {Canary} rollout */
function canaryCard({ agent, url, percent, min_tasks, stage, time, by, reason, stable, canary }) {
  /** @param {string} side @param {Tally} tally */
  const row = (side, { tasks, ended, completed, errors, needed_a_person }) => [
    side,
    tasks,
    share(completed, ended),
    share(errors, tasks),
    share(needed_a_person, tasks),
  ];
  /** @param {string} verb @param {string} effect */
  const steer = (verb, effect) => {
    const path = `canaries/${agent}/${verb.toLowerCase().replace(" ", "-")}`;
    const title = `${verb} the canary of ${agent}?`;
    return orderButton({ verb, title, path, describe: () => note(effect) });
  };
  return h(
    "article",
    { class: "card" },
    h("h2", {}, `Canary of ${agent} `, badge(...STAGES[stage])),
    note(`${percent}% of new tasks go to ${url}. It is judged after ${count(min_tasks, "task")}.`),
    time && note(`By ${by} at ${clock(time)} UTC`, reason ? `: ${reason}` : "."),
    table(
      ["Side", "Tasks", "Completed", "Met an error", "Needed a person"],
      [row("stable", stable), row("canary", canary)],
    ),
    h(
      "div",
      { class: "buttons" },
      stage === "running"
        ? steer("Pause", "It keeps its tasks and sessions, and gets no new ones.")
        : steer("Resume", "It gets new tasks again, and a new sample begins."),
      stage !== "rolled_back" && steer("Roll back", "Its unfinished tasks and sessions are lost."),
    ),
  );
}

/** @param {Candidate} candidate */
function candidateCard({ since, calls, different, missed, shifts, unsure }) {
  const rows = shifts.map(({ count, before, after, chain, capability, cause }) => [
    count,
    decisionBadge(before),
    decisionBadge(after),
    chain.join(" → "),
    capability,
    withCode(cause),
  ]);
  return h(
    "article",
    { class: "card" },
    h("h2", {}, "Candidate policy"),
    note(
      `It differs on ${different} of ${count(calls, "call")} since ${clock(since)} UTC.`,
      missed > 0 && ` It fell behind, and missed ${count(missed, "event")}.`,
    ),
    Object.entries(unsure).map(([why, calls]) =>
      note(`${count(calls, "call")} could not be compared: ${why}.`),
    ),
    rows.length > 0 && table(["Calls", "Now", "Candidate", "Chain", "Capability", "Because"], rows),
  );
}
