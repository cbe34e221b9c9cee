// The Approvals page: lists the held calls, and lets an operator approve or deny each one.

import { accountList } from "./account.js";
import { answerPanel, decidingFacts } from "./answer.js";
import { get } from "./api.js";
import { argumentSummary } from "./arguments.js";
import { callBadge, resultText, scoreList, taskLink } from "./call.js";
import { definitionList, empty, h, heading, note } from "./dom.js";
import { count, formatTime } from "./format.js";
import { live } from "./live.js";
import { branch, inTreeOrder } from "./tree.js";

const MAX_SHOWN = 100;

/** @param {ViewContext} visit */
export function approvalsView(visit) {
  const draw = (/** @type {{approvals: Approval[]}} */ { approvals }) => [
    approvals.length
      ? approvals.slice(0, MAX_SHOWN).map(card)
      : empty("No call is waiting for approval."),
    approvals.length > MAX_SHOWN &&
      note(`These are the oldest ${MAX_SHOWN} of ${count(approvals.length, "request")}.`),
  ];
  return [heading("Approvals"), live(visit, () => get("approvals", visit.signal), draw)];
}

/** @param {Approval} approval */
function card(approval) {
  const { id, capability, reason, account, time, expires } = approval;
  const callerSays = reason && [
    h("q", {}, reason),
    h("small", {}, "The caller wrote this. The gateway has not checked it."),
  ];
  const background = definitionList([
    ["Grants", accountList(account.filter(({ stops }) => !stops))],
    ["Scores", scoreList(approval.scores)],
    ["Upstream", h("code", {}, approval.upstream)],
    ["Requested", `${formatTime(time)} UTC, expires ${formatTime(expires)} UTC`],
    ["Task", [taskLink(approval), taskHistory(approval.task_so_far)]],
  ]);
  return h(
    "article",
    { class: "card approval", "data-row": id },
    h("h2", {}, capability, " ", h("code", { class: "name" }, id)),
    h(
      "div",
      { class: "split" },
      h(
        "div",
        {},
        definitionList([...decidingFacts(approval), ["Caller says", callerSays]]),
        answerPanel(approval),
      ),
      background,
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
