// The dialog in which an operator confirms an action, and gives a reason for the audit log.

import { ApiError, post } from "./api.js";
import { dialog, errorMessage, field, h, replace } from "./dom.js";
import { announce } from "./notices.js";

/**
 * @template T
 * @typedef {object} Action
 * @property {string} verb
 * @property {string} what What the verb applies to, such as "the agent guide".
 * @property {() => Child} describe Renders the facts that the operator needs in order to decide.
 * @property {(answer: T) => Child} report Says what came of the action.
 * @property {string} path
 * @property {object} [body]
 * @property {"primary" | "danger"} [tone]
 */

const SENT = "This has been sent, and can no longer be cancelled. Waiting for the gateway…";

/** @template T @param {Action<T>} action */
export function actionButton(action) {
  const key = `${action.path} ${JSON.stringify(action.body)}`;
  const onclick = () => confirmAction(action);
  return h("button", { type: "button", class: action.tone, "data-key": key, onclick }, action.verb);
}

/** @template T @param {Action<T>} action */
export function confirmAction({ verb, what, describe, report, path, body, tone }) {
  const reason = h("input", { maxlength: 2000, autocomplete: "off" });
  const [progress, errorBox] = [h("p", { role: "status" }), h("p", { role: "alert" })];
  const send = h("button", { class: tone ?? "primary" }, verb);
  const close = h("button", { type: "button", onclick: () => box.close() }, "Cancel");
  /** Stands in for the dialog if that is closed too early. @type {Element | undefined} */
  let reminder;
  const setSending = (/** @type {boolean} */ isSending) => {
    send.disabled = reason.disabled = isSending;
    replace(progress, isSending && SENT);
    reminder?.remove();
  };
  const onsubmit = async (/** @type {Event} */ event) => {
    event.preventDefault();
    setSending(true);
    replace(errorBox);
    replace(close, "Close");
    box.focus({ preventScroll: true });
    try {
      const answer = await post(path, { ...body, reason: reason.value.trim() || undefined });
      box.close();
      announce("good", report(answer));
    } catch (error) {
      if (box.open) replace(errorBox, failure(error));
      else announce("bad", [`${verb} ${what}: `, failure(error)]);
    }
    setSending(false);
    dispatchEvent(new Event("action-sent"));
  };
  const form = h(
    "form",
    { onsubmit },
    field("Reason, for the audit log", reason),
    progress,
    errorBox,
    h("div", { class: "buttons" }, send, close),
  );
  const box = dialog(`${verb} ${what}?`, describe(), form);
  box.addEventListener("close", () => {
    if (send.disabled) reminder = announce("warn", `${verb} ${what}: ${SENT}`);
  });
}

/** @param {unknown} error */
function failure(error) {
  const wasRejected = error instanceof ApiError && error.status >= 400 && error.status < 500;
  return [errorMessage(error), !wasRejected && " The action may or may not have taken effect."];
}
