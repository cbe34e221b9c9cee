// Tells the operator when a page does not show the calls of every replica.

import { get } from "./api.js";
import { h, note } from "./dom.js";

/** @param {AbortSignal} signal */
export async function hasReplicas(signal) {
  /** @type {Me} */
  const me = await get("me", signal);
  return me.has_replicas;
}

export const oneReplicaNote = () =>
  note(
    h("b", {}, "This page shows only the calls that one replica served. "),
    "A task's page has its calls from every replica.",
  );

/** @param {{replicas: number | null, answered: number}} task */
export function missingReplicasWarning({ replicas, answered }) {
  if (replicas === null)
    return h("p", { class: "warning" }, "No other replica can be asked, so calls may be missing.");
  const text = `Only ${answered} of ${replicas} replicas answered, so calls may be missing.`;
  return answered < replicas && h("p", { class: "warning" }, text);
}

/** @param {{has_replicas: boolean, replicas: number | null, answered: number}} task */
export function gatheredFrom({ has_replicas, replicas, answered }) {
  if (!has_replicas || answered !== replicas) return false;
  const running = replicas === 1 ? "the only running replica" : `all ${replicas} replicas`;
  return ` Gathered from ${running}. Calls that a stopped replica served are only in its own log.`;
}
