// Renders one audit record, either as short labels for a list or in full.

import { get } from "./api.js";
import { badge, definitionList, h, note } from "./dom.js";
import { duration, errorText, shorten } from "./format.js";
import { href, taskHref } from "./routes.js";

/** @type {Record<string, ["good" | "bad" | "warn", string]>} */
const DECISIONS = {
  allow: ["good", "allowed"],
  deny: ["bad", "refused"],
  hold: ["warn", "held"],
  would_deny: ["warn", "would refuse"],
};

/** @param {string} decision */
export const decisionBadge = (decision) => badge(...(DECISIONS[decision] ?? ["plain", decision]));

/** The call's decision, or "action" for an operator's action. @param {Call} call */
export const callBadge = (call) =>
  call.operator ? badge("plain", "action") : decisionBadge(call.decision);

/** @param {Call} call */
export const tone = (call) =>
  call.operator ? "plain" : (DECISIONS[call.decision]?.[0] ?? "plain");

/** @param {Call} call */
export const callerOf = (call) => call.operator ?? call.caller ?? "(unknown)";

/** @param {Call} call */
export function chainOf(call) {
  return call.chain.length ? call.chain.join(" → ") : callerOf(call);
}

/** @param {Call} call */
export function targetOf({ capability, agent, method }) {
  return capability ?? ([agent, method].filter(Boolean).join(" ") || "(unknown)");
}

/** The rule or code that stopped the call, or else its outcome and duration. @param {Call} call */
export function resultText(call) {
  if (call.decision === "deny" || call.decision === "hold") return call.rule ?? call.code ?? "";
  if (call.duration_ms === null) return "no reply yet";
  const outcome = call.outcome === "unknown" ? "outcome unknown" : call.outcome.replace("_", " ");
  return `${outcome}, ${duration(call.duration_ms)}`;
}

/** @param {Record<string, unknown>} args */
export function argumentSummary(args) {
  const pairs = Object.entries(args).map(([name, value]) => `${name}=${JSON.stringify(value)}`);
  return shorten(pairs.join(" "), 200);
}

/** Shows values as JSON, so that `"1"` and `1` differ and no value can pose as another argument. */
export function argumentList(/** @type {Record<string, unknown>} */ args) {
  return Object.entries(args).map(([name, value]) => {
    const shown = /^[\w.-]+$/.test(name) ? name : JSON.stringify(name);
    return h("pre", {}, h("b", {}, shown), ` = ${JSON.stringify(value, null, 2)}`);
  });
}

/** @param {Record<string, number | null>} [scores] */
export function scoreList(scores = {}) {
  const lines = Object.entries(scores).map(([rule, score]) => `${rule}: ${score ?? "no score"}`);
  return lines.join(", ");
}

/** Says where a call's values came from, a sentence for each. @param {string[]} [sentences] */
export const sourceList = (sentences = []) =>
  sentences.map((sentence) => h("div", {}, withCode(sentence)));

/** Turns the names that a message puts in backticks into `<code>`. @param {string | null} text */
export function withCode(text) {
  return text?.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));
}

/** @param {{task: string | null, call?: string, cursor?: string}} call */
export function taskLink(call) {
  return call.task && h("a", { href: taskHref(call), class: "id" }, call.task);
}

/** @param {Call} call @param {Call[]} earlier The calls that led to `call`, oldest first. */
export function callDetails(call, earlier = []) {
  const { subject, evidence } = call;
  const wasSent = call.decision !== "deny" && call.decision !== "hold";
  return definitionList([
    ["Decision", [callBadge(call), " ", call.code && h("code", {}, call.code)]],
    ["Because", withCode(call.cause)],
    ["Rule", call.rule],
    ["Flagged by", call.flagged.join(", ")],
    ["Policy", call.policies.length > 0 && policyLines(call)],
    // If no policy line decided this call, show the grants of the earlier hops, because their
    // `onward` may be what refused it.
    ["Earlier hops", !call.policies.length && !call.operator && earlier.map(policyLines)],
    ["Approved by", call.approved_by?.join(", ")],
    ["Approval", call.approval && h("code", {}, call.approval)],
    ["Scores", scoreList(call.scores)],
    [call.operator ? "Operator" : "Chain", chainOf(call)],
    ["End user", subject && h("a", { href: href("calls", { subject }) }, subject)],
    ["Method", call.method],
    ["Arguments", argumentList(call.args)],
    ["Sources", sourceList(call.where_from)],
    ["Answers", call.answers && argumentList(call.answers)],
    [call.operator ? "Reason" : "Caller says", call.reason && h("q", {}, call.reason)],
    ["Outcome", wasSent ? [resultText(call), call.result && ` (${call.result})`] : "not sent"],
    ["Late reply", evidence && `${evidence.outcome} (${evidence.result}) at ${evidence.time}`],
    ["Made by", call.fuzzing && "a campaign or a replay"],
    ["Time", call.time],
    ["Call", h("code", {}, call.call)],
    ["Task", taskLink(call)],
  ]);
}

/** Lists the record's policy lines, and adds their text if the files have not changed since. */
function policyLines(/** @type {Call} */ call) {
  const locations = call.policies.map((at) =>
    h("div", {}, h("code", { title: at }, at.split(/[\\/]/).at(-1))),
  );
  const box = h("div", {}, locations);
  const query = new URLSearchParams(call.policies.slice(0, 20).map((at) => ["at", at]));
  /** @type {Promise<{policy_files: string, policies: {at: string, text: string}[]}>} */
  const response = get(`policies?${query}`);
  response.then(
    ({ policy_files, policies }) => {
      if (policy_files !== (call.policy_files ?? call.policy_version)) {
        return box.append(
          note(
            "The policy files have changed since this call, ",
            `which was decided under version ${call.policy_version}.`,
          ),
        );
      }
      call.policies.forEach((at, index) => {
        const texts = policies.filter((policy) => policy.at === at).map(({ text }) => text);
        const blocks = texts.map((text) => h("pre", { class: "policy" }, text));
        locations[index].append(...blocks);
      });
    },
    (error) => box.append(note(errorText(error))),
  );
  return box;
}
