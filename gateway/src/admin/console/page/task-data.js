// Loads what the Task page shows: the task's calls, and the approvals of those that were held.

import { ApiError, get } from "./api.js";

export const MAX_CALLS = 1000;
/** Each approval costs a request in every refresh. */
const MAX_APPROVALS = 5;

/**
 * @typedef {object} Task
 * @property {Call[]} calls Sorted by time.
 * @property {Record<string, Approval | null>} approvals Null if it has been used or has expired.
 * @property {boolean} has_replicas
 * @property {number | null} replicas
 * @property {number} answered
 */

/** @typedef {{task: string, near: string | null}} Search */

/**
 * @param {Search} search @param {string | null} selected The id of the selected call.
 * @param {AbortSignal} signal @returns {Promise<Task>}
 */
export async function loadTask(search, selected, signal) {
  const task = await loadCalls(search, signal);
  return { ...task, approvals: await approvalsOf(task.calls, selected, signal) };
}

/**
 * The calls from all replicas are summaries, so the whole records in this replica's log replace them.
 * @param {Search} search @param {AbortSignal} signal @returns {Promise<GatheredTask>}
 */
export async function loadCalls(search, signal) {
  /** @type {GatheredTask} */
  const gathered = await get(`tasks/${encodeURIComponent(search.task)}?all`, signal);
  const { calls: summaries, has_replicas, replicas, answered } = gathered;
  const byId = new Map(summaries.map((call) => [call.call, call]));
  for (const call of (await ownCalls(search, summaries.length > 0, signal)).toReversed())
    byId.set(call.call, { ...call, account: byId.get(call.call)?.account ?? call.account });
  const calls = [...byId.values()]
    .filter(({ housekeeping, decision }) => !housekeeping || decision !== "allow")
    .sort((one, other) => Date.parse(one.time) - Date.parse(other.time));
  return { calls, has_replicas, replicas, answered };
}

/**
 * @param {Search} search @param {boolean} isRecent If so, the older part of the log is not searched
 *   for a task that other replicas may have served alone.
 * @param {AbortSignal} signal
 */
async function ownCalls(search, isRecent, signal) {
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
    const needsMore = calls.length ? lacksFirstCall && calls.length < MAX_CALLS : !isRecent;
    start = needsMore && page.next ? { cursor: page.next } : null;
  }
  return calls;
}

/**
 * Loads the approvals of the selected call and of the latest held calls.
 * @param {Call[]} calls @param {string | null} selected @param {AbortSignal} signal
 */
async function approvalsOf(calls, selected, signal) {
  const held = calls.filter(({ decision }) => decision === "hold");
  const wanted = [...held.filter(({ call }) => call === selected), ...held.slice(-MAX_APPROVALS)];
  const ids = new Set(wanted.flatMap(({ approval }) => approval ?? []));
  const load = async (/** @type {string} */ id) => {
    try {
      return [id, await get(`approvals/${id}`, signal)];
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      // If the state store is down, the calls are still worth showing.
      return [id, error.status === 404 ? null : undefined];
    }
  };
  return Object.fromEntries(await Promise.all([...ids].sort().map(load)));
}
