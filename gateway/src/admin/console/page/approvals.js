// The Approvals page: lists the held calls, and lets an operator approve or deny each one.

import { get } from "./api.js";
import {
  argumentList,
  argumentSummary,
  callBadge,
  resultText,
  scoreList,
  sourceList,
  taskLink,
  withCode,
} from "./call.js";
import { definitionList, empty, h, heading, note } from "./dom.js";
import { count, formatTime } from "./format.js";
import { live } from "./live.js";
import { actionButton } from "./action.js";
import { branch, inTreeOrder } from "./tree.js";

const MAX_SHOWN = 100;

/** @param {ViewContext} visit */
export function approvalsView({ signal }) {
  const draw = (/** @type {{approvals: Approval[]}} */ { approvals }) => [
    approvals.length
      ? approvals.slice(0, MAX_SHOWN).map(card)
      : empty("No call is waiting for approval."),
    approvals.length > MAX_SHOWN &&
      note(`These are the oldest ${MAX_SHOWN} of ${count(approvals.length, "request")}.`),
  ];
  return [heading("Approvals"), live(signal, () => get("approvals", signal), draw)];
}

/**
 * The parts of the call that an approval applies to. The confirmation dialog repeats them.
 * @param {Approval} approval @returns {[string, Child][]}
 */
function coveredFields({ chain, subject, args, answers, args_cut, where_from }) {
  const warning = h(
    "p",
    { class: "warning" },
    "Part of the arguments is hidden because it is too long or secret. ",
    "An approval covers the hidden part too.",
  );
  return [
    ["Chain", chain.join(" → ")],
    ["End user", subject],
    ["Sources", sourceList(where_from)],
    ["Arguments", [argumentList(args), args_cut && warning]],
    ["Answers", answers && argumentList(answers)],
  ];
}

/** @param {Approval} approval */
function card(approval) {
  const { id, capability, reason } = approval;
  /** @param {string} verb @param {"primary" | "danger"} tone */
  const decisionButton = (verb, tone) => {
    const [title, path] = [`${verb} ${capability}?`, `approvals/${id}/${verb.toLowerCase()}`];
    return actionButton({
      verb,
      tone,
      title,
      path,
      describe: () => definitionList(coveredFields(approval)),
    });
  };
  const rules = approval.rules.map(({ rule, approvers, approved_by }) => {
    const waiting = `waiting for ${approvers?.length ? approvers.join(" or ") : "any operator"}`;
    return h("div", {}, `${rule}, ${approved_by ? `approved by ${approved_by}` : waiting}`);
  });
  const details = definitionList([
    ...coveredFields(approval),
    [
      "Caller says",
      reason && [
        h("q", {}, reason),
        h("small", {}, "The caller wrote this. The gateway has not checked it."),
      ],
    ],
    ["Held by", rules],
    ["Because", withCode(approval.cause)],
    ["Scores", scoreList(approval.scores)],
    ["Upstream", h("code", {}, approval.upstream)],
    ["Requested", `${formatTime(approval.time)} UTC, expires ${formatTime(approval.expires)}`],
    ["Task", [taskLink(approval), taskHistory(approval.task_so_far)]],
  ]);
  return h(
    "article",
    { class: "card approval" },
    h("h2", {}, capability, " ", h("code", {}, id)),
    details,
    h(
      "div",
      { class: "buttons" },
      decisionButton("Approve", "primary"),
      decisionButton("Deny", "danger"),
    ),
  );
}

/** @param {Call[]} calls */
function taskHistory(calls) {
  const items = inTreeOrder(calls).map(({ call, depth }) => {
    const args = h("code", {}, argumentSummary(call.args));
    return h("li", {}, branch(call, depth), callBadge(call), h("span", {}, resultText(call)), args);
  });
  return items.length > 0 && h("ol", { class: "task-history", "aria-label": "Task so far" }, items);
}
