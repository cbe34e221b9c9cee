// Lets an operator approve or deny a held call. The Approvals page and the Task page both use this.

import { accountList } from "./account.js";
import { actionButton } from "./action.js";
import { argumentList } from "./arguments.js";
import { definitionList, h, names, withCode } from "./dom.js";
import { formatTime } from "./format.js";

/**
 * The facts that decide an approval: who asks, for what, with which values, and why it was held.
 * @param {Approval} approval @returns {[string, Child][]}
 */
export function decidingFacts(approval) {
  const { chain, subject, answers, args_cut, account, cause, task, later_tasks } = approval;
  const warning = h(
    "p",
    { class: "warning" },
    "Part of the arguments is hidden because it is too long or secret. ",
    "An approval covers the hidden part too.",
  );
  return [
    ["Chain", names(chain)],
    ["End user", subject],
    ["Arguments", [args_cut && warning, argumentList(approval)]],
    ["Held in", later_tasks.length > 0 && sharedNote([task, ...later_tasks])],
    ["Answers", answers && argumentList({ args: answers })],
    ["Because", [withCode(cause), accountList(account.filter(({ stops }) => stops))]],
  ];
}

/** @param {(string | null)[]} tasks */
const sharedNote = (tasks) =>
  h(
    "p",
    { class: "warning" },
    `The same call is held in the tasks ${tasks.join(", ")}. One answer serves them all, `,
    "though its values may have other sources in each.",
  );

/** Says how the request stands, and offers the answers that this operator may give. */
export function answerPanel(/** @type {Approval} */ approval) {
  const { id, capability, status, may_approve, may_deny } = approval;
  /** @param {string} verb @param {"primary" | "danger"} tone */
  const button = (verb, tone) =>
    actionButton({
      verb,
      tone,
      what: capability ?? id,
      path: `approvals/${id}/${verb.toLowerCase()}`,
      describe: () => definitionList(decidingFacts(approval)),
      report: (/** @type {Approval} */ answered) => `${capability ?? id}: ${standing(answered)}`,
    });
  const isOutsider = status === "pending" && !may_approve && !may_deny;
  return h(
    "div",
    { class: "answer" },
    h("p", {}, standing(approval), isOutsider && " You are not one of its approvers."),
    h(
      "div",
      { class: "buttons" },
      may_approve && button("Approve", "primary"),
      may_deny && button("Deny", "danger"),
    ),
  );
}

/** @param {Approval} approval */
function standing({ status, rules, awaited, denied_by, expires }) {
  const until = `until ${formatTime(expires)} UTC`;
  if (status === "denied") return `Denied by ${denied_by}. The same call is refused ${until}.`;
  const approvers = [...new Set(rules.flatMap(({ approved_by }) => approved_by ?? []))];
  const approved = `Approved by ${approvers.join(" and ")}.`;
  if (status === "approved") return `${approved} The call can be made once, ${until}.`;
  const waiting = approvers.length ? `${approved} Still waiting` : "Waiting";
  return `${waiting} for ${awaited.join(", and for ")}.`;
}
