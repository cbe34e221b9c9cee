// The Rollouts page: the canaries, and the calls that a candidate policy would decide differently.

import { actionButton } from "./action.js";
import { get } from "./api.js";
import { decisionBadge } from "./call.js";
import { badge, empty, h, heading, names, note, table, withCode } from "./dom.js";
import { count, formatTime } from "./format.js";
import { live } from "./live.js";
import { hasReplicas, oneReplicaNote } from "./replicas.js";

/** @type {Record<Canary["stage"], ["good" | "warn" | "bad", string]>} */
const STAGES = {
  running: ["good", "running"],
  paused: ["warn", "paused"],
  rolled_back: ["bad", "rolled back"],
};

/** @param {ViewContext} visit */
export function rolloutsView(visit) {
  const load = () => Promise.all([get("rollouts", visit.signal), hasReplicas(visit.signal)]);
  /** @param {[{candidate: Candidate | null, canaries: Canary[]}, boolean]} loaded */
  const draw = ([{ candidate, canaries }, isOneReplica]) =>
    candidate || canaries.length
      ? [
          isOneReplica && oneReplicaNote(),
          canaries.map(canaryCard),
          candidate && candidateCard(candidate),
        ]
      : empty(
          withCode(
            "There is no rollout: no agent has a `canary`, and `serve` was started without `--candidate`.",
          ),
        );
  return [heading("Rollouts"), live(visit, load, draw)];
}

/** @param {number} part @param {number} whole */
function percentage(part, whole) {
  return whole ? `${Math.round((100 * part) / whole)}%` : "";
}

/** @param {Canary} rollout */
function canaryCard({ agent, url, percent, min_tasks, stage, time, by, reason, stable, canary }) {
  /** @param {string} side @param {VariantCounts} tally */
  const row = (side, { tasks, ended, completed, errors, needed_a_person }) => ({
    key: `${agent} ${side}`,
    cells: [
      side,
      tasks,
      percentage(completed, ended),
      percentage(errors, tasks),
      percentage(needed_a_person, tasks),
    ],
  });
  /** @param {string} verb @param {string} effect */
  const canaryButton = (verb, effect) => {
    const path = `canaries/${agent}/${verb.toLowerCase().replace(" ", "-")}`;
    const what = `the canary of ${agent}`;
    const report = () => `Done for ${agent}. ${effect}`;
    return actionButton({ verb, what, path, describe: () => note(effect), report });
  };
  return h(
    "article",
    { class: "card", "data-row": agent },
    h("h2", {}, `Canary of ${agent} `, badge(...STAGES[stage])),
    note(
      `${percent}% of new tasks go to ${url}. `,
      `The gateway evaluates the canary once it has had ${count(min_tasks, "task")}.`,
    ),
    time && note(`By ${by} at ${formatTime(time)} UTC`, reason ? [": ", withCode(reason)] : "."),
    table(
      ["Side", "Tasks", "Completed", "Had an error", "Needed a person"],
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
  const rows = shifts.map(({ count, before, after, chain, capability, cause }) => ({
    key: JSON.stringify([before, after, chain, capability]),
    cells: [
      count,
      decisionBadge(before),
      decisionBadge(after),
      names(chain),
      capability,
      withCode(cause),
    ],
  }));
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
      note(`${count(calls, "call")} could not be compared: `, withCode(why), "."),
    ),
    rows.length > 0 &&
      table(["Calls", "Current policy", "Candidate", "Chain", "Capability", "Because"], rows),
  );
}
