// The Rollouts page: the canaries, and the calls that a candidate policy would decide differently.

import { get } from "./api.js";
import { decisionBadge, withCode } from "./call.js";
import { badge, empty, h, heading, note, table } from "./dom.js";
import { count, formatTime } from "./format.js";
import { live } from "./live.js";
import { actionButton } from "./action.js";

/** @type {Record<Canary["stage"], ["good" | "warn" | "bad", string]>} */
const STAGES = {
  running: ["good", "running"],
  paused: ["warn", "paused"],
  rolled_back: ["bad", "rolled back"],
};

/** @param {ViewContext} visit */
export function rolloutsView({ signal }) {
  /** @param {{candidate: Candidate | null, canaries: Canary[]}} rollouts */
  const draw = ({ candidate, canaries }) =>
    candidate || canaries.length
      ? [canaries.map(canaryCard), candidate && candidateCard(candidate)]
      : empty(
          withCode(
            "There is no rollout: no agent has a `canary`, and `serve` was started without `--candidate`.",
          ),
        );
  return [heading("Rollouts"), live(signal, () => get("rollouts", signal), draw)];
}

/** @param {number} part @param {number} whole */
function percentage(part, whole) {
  return whole ? `${Math.round((100 * part) / whole)}%` : "";
}

/** @param {Canary} rollout */
function canaryCard({ agent, url, percent, min_tasks, stage, time, by, reason, stable, canary }) {
  /** @param {string} version @param {VariantCounts} tally */
  const row = (version, { tasks, ended, completed, errors, needed_a_person }) => [
    version,
    tasks,
    percentage(completed, ended),
    percentage(errors, tasks),
    percentage(needed_a_person, tasks),
  ];
  /** @param {string} verb @param {string} effect */
  const canaryButton = (verb, effect) => {
    const path = `canaries/${agent}/${verb.toLowerCase().replace(" ", "-")}`;
    const title = `${verb} the canary of ${agent}?`;
    return actionButton({ verb, title, path, describe: () => note(effect) });
  };
  return h(
    "article",
    { class: "card" },
    h("h2", {}, `Canary of ${agent} `, badge(...STAGES[stage])),
    note(
      `${percent}% of new tasks go to ${url}. `,
      `The gateway evaluates the canary once it has had ${count(min_tasks, "task")}.`,
    ),
    time && note(`By ${by} at ${formatTime(time)} UTC`, reason ? `: ${reason}` : "."),
    table(
      ["Version", "Tasks", "Completed", "Had an error", "Needed a person"],
      [row("stable", stable), row("canary", canary)],
    ),
    h(
      "div",
      { class: "buttons" },
      stage === "running"
        ? canaryButton(
            "Pause",
            "The canary keeps its current tasks and sessions, and gets no new ones.",
          )
        : canaryButton(
            "Resume",
            "The canary gets new tasks again, and its counts start from zero.",
          ),
      stage !== "rolled_back" &&
        canaryButton(
          "Roll back",
          "The canary gets no more calls. Its unfinished tasks and sessions are lost.",
        ),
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
      `The candidate would have decided ${different} of ${count(calls, "call")} differently `,
      `since ${formatTime(since)} UTC.`,
      missed > 0 &&
        ` The comparison could not keep up with the traffic, and skipped ${count(missed, "event")}.`,
    ),
    Object.entries(unsure).map(([why, calls]) =>
      note(`${count(calls, "call")} could not be compared: ${why}.`),
    ),
    rows.length > 0 &&
      table(["Calls", "Current policy", "Candidate", "Chain", "Capability", "Because"], rows),
  );
}
