// Renders one audit record, either as short labels for a list or in full.

import { accountList, accountOf } from "./account.js";
import { argumentList } from "./arguments.js";
import { badge, definitionList, h, names, withCode } from "./dom.js";
import { count, duration } from "./format.js";
import { href, taskHref } from "./routes.js";

/** @type {Record<string, ["good" | "bad" | "warn", string]>} */
const DECISIONS = {
  allow: ["good", "allowed"],
  deny: ["bad", "refused"],
  hold: ["warn", "held"],
  would_deny: ["warn", "would be refused"],
};

/** @type {Record<string, string>} */
const OUTCOMES = { unknown: "outcome unknown", not_dispatched: "not sent" };

export const UNKNOWN_CALLER = "unknown caller";

/** @param {string} decision */
export const decisionBadge = (decision) => badge(...(DECISIONS[decision] ?? ["plain", decision]));

/** The call's decision, or "action" for an operator's action. @param {Call} call */
export const callBadge = (call) =>
  call.operator ? badge("plain", "action") : decisionBadge(call.decision);

/** @param {Call} call */
export const tone = (call) =>
  call.operator ? "plain" : (DECISIONS[call.decision]?.[0] ?? "plain");

/** @param {Call} call */
export const callerOf = (call) => call.operator ?? call.caller ?? UNKNOWN_CALLER;

/** @param {Call} call */
export function chainOf(call) {
  return call.chain.length ? names(call.chain) : callerOf(call);
}

/** The capability that was called, or the kind of action. @param {Call} call */
export function nameOf({ operator, capability, agent, method }) {
  if (operator) return [method, agent].filter(Boolean).join(" ");
  return capability ?? ([agent, method].filter(Boolean).join(" ") || "unknown call");
}

/** The rule or code that stopped the call, or else its outcome and duration. @param {Call} call */
export function resultText(call) {
  if (call.decision === "deny" || call.decision === "hold") {
    const what = call.rule ?? call.stopped_by?.kind ?? call.code ?? "";
    return call.count ? `${what}, ${count(call.count, "request")}` : what;
  }
  if (call.duration_ms === null) return "no reply yet";
  return `${OUTCOMES[call.outcome] ?? call.outcome}, ${duration(call.duration_ms)}`;
}

/** @param {Record<string, number | null>} [scores] */
export function scoreList(scores = {}) {
  const lines = Object.entries(scores).map(([rule, score]) => `${rule}: ${score ?? "no score"}`);
  return lines.join(", ");
}

/** @param {{task: string | null, call?: string, cursor?: string}} call */
export function taskLink(call) {
  return call.task && h("a", { href: taskHref(call), class: "id" }, call.task);
}

/** Links to the held call, its answers and its retry. @param {Call} call @param {string} text */
export function approvalLink({ approval }, text) {
  return approval && h("a", { href: href("calls", { approval }) }, text);
}

/** @param {Call} call */
export function callDetails(call) {
  const { subject, evidence, approval } = call;
  const wasSent = call.decision !== "deny" && call.decision !== "hold";
  const account = accountOf(call);
  // If nothing in the policy stopped the call, the account's heading only repeats the cause.
  const obstacle = account.filter(({ stops, at, text }) => stops && (at.length || text));
  const result = call.result && [" (", withCode(call.result), ")"];
  const related = approvalLink(call, "Held call, answers and retry");
  return definitionList([
    ["Decision", [callBadge(call), " ", call.code && h("code", {}, call.code)]],
    ["Because", [withCode(call.cause), accountList(obstacle)]],
    ["Flagged by", call.flagged.join(", ")],
    [call.operator ? "Operator" : "Chain", chainOf(call)],
    ["End user", subject && h("a", { href: href("calls", { subject }) }, subject)],
    ["Held call", call.about],
    ["Arguments", argumentList(call)],
    ["Answers", call.answers && argumentList({ args: call.answers })],
    ["Grants", accountList(account.filter(({ stops }) => !stops))],
    ["Approved by", call.approved_by?.join(", ")],
    ["Approval", approval && [h("code", {}, approval), h("div", {}, related)]],
    ["Scores", scoreList(call.scores)],
    [call.operator ? "Reason" : "Caller says", call.reason && h("q", {}, call.reason)],
    [call.operator ? "Action" : "Method", call.method],
    ["Outcome", wasSent ? [resultText(call), result] : "not sent"],
    ["Late reply", evidence && `${evidence.outcome} (${evidence.result}) at ${evidence.time}`],
    ["Made by", call.fuzzing && "a campaign or a replay"],
    ["Time", call.time],
    ["Call", h("code", {}, call.call)],
    ["Task", taskLink(call)],
  ]);
}
