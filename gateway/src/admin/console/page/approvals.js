// The calls that wait for a person.

import { get } from "./api.js";
import {
  argumentList,
  argumentsInBrief,
  endingOf,
  scoreList,
  taskLink,
  verdict,
  withCode,
} from "./call.js";
import { empty, facts, h, heading, note } from "./dom.js";
import { clock, count } from "./format.js";
import { live } from "./live.js";
import { orderButton } from "./order.js";
import { branch, inTreeOrder } from "./tree.js";

const MOST_SHOWN = 100;

/** @param {Visit} visit */
export function approvalsView({ signal }) {
  const draw = (/** @type {{approvals: Approval[]}} */ { approvals }) => [
    approvals.length ? approvals.slice(0, MOST_SHOWN).map(card) : empty("No call is waiting."),
    approvals.length > MOST_SHOWN &&
      note(`These are the oldest ${MOST_SHOWN} of ${count(approvals.length, "request")}.`),
  ];
  return [heading("Approvals"), live(signal, () => get("approvals", signal), draw)];
}

/** What an answer covers. @param {Approval} approval @returns {[string, Child][]} */
function essentials({ chain, subject, args, answers, args_cut }) {
  const warning = h("p", { class: "warning" }, "Not all of the arguments could be kept and shown.");
  return [
    ["Chain", chain.join(" → ")],
    ["End user", subject],
    ["Arguments", [argumentList(args), args_cut && warning]],
    ["Answers", answers && argumentList(answers)],
  ];
}

/** @param {Approval} approval */
function card(approval) {
  const { id, capability, reason } = approval;
  /** @param {string} verb @param {"primary" | "danger"} tone */
  const answer = (verb, tone) => {
    const [title, path] = [`${verb} ${capability}?`, `approvals/${id}/${verb.toLowerCase()}`];
    return orderButton({ verb, tone, title, path, describe: () => facts(essentials(approval)) });
  };
  const rules = approval.rules.map(({ rule, approvers, approved_by }) => {
    const waiting = `for ${approvers?.length ? approvers.join(" or ") : "any operator"}`;
    return h("div", {}, `${rule}, ${approved_by ? `approved by ${approved_by}` : waiting}`);
  });
  const details = facts([
    ...essentials(approval),
    [
      "Caller says",
      reason && [h("q", {}, reason), h("small", {}, "The caller's words, unchecked.")],
    ],
    ["Held by", rules],
    ["Because", withCode(approval.cause)],
    ["Scores", scoreList(approval.scores)],
    ["Upstream", h("code", {}, approval.upstream)],
    ["Asked", `${clock(approval.time)} UTC, and expires ${clock(approval.expires)}`],
    ["Task", [taskLink(approval), taskSoFar(approval.task_so_far)]],
  ]);
  return h(
    "article",
    { class: "card approval" },
    h("h2", {}, capability, " ", h("code", {}, id)),
    details,
    h("div", { class: "buttons" }, answer("Approve", "primary"), answer("Deny", "danger")),
  );
}

/** @param {Call[]} calls */
function taskSoFar(calls) {
  const items = inTreeOrder(calls).map(({ call, depth }) => {
    const args = h("code", {}, argumentsInBrief(call.args));
    return h("li", {}, branch(call, depth), verdict(call), h("span", {}, endingOf(call)), args);
  });
  return items.length > 0 && h("ol", { class: "so-far", "aria-label": "Task so far" }, items);
}
