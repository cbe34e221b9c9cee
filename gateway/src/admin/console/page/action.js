// The dialog in which an operator confirms an action, and gives a reason for the audit log.

import { post } from "./api.js";
import { dialog, field, h, replace } from "./dom.js";
import { errorText } from "./format.js";

/**
 * @typedef {object} Action
 * @property {string} verb
 * @property {string} title
 * @property {() => Child} describe Renders what the action applies to. The dialog repeats this,
 *   because a live update may have moved the rows just before the click.
 * @property {string} path
 * @property {object} [body]
 * @property {"primary" | "danger"} [tone]
 */

/** @param {Action} action */
export function actionButton(action) {
  const key = `${action.path} ${JSON.stringify(action.body)}`;
  const onclick = () => confirmAction(action);
  return h("button", { type: "button", class: action.tone, "data-key": key, onclick }, action.verb);
}

/** @param {Action} action */
export function confirmAction({ verb, title, describe, path, body, tone }) {
  const reason = h("input", { maxlength: 2000, autocomplete: "off", autofocus: true });
  const [errorBox, send] = [
    h("p", { role: "alert" }),
    h("button", { class: tone ?? "primary" }, verb),
  ];
  const cancel = h("button", { type: "button", onclick: () => box.close() }, "Cancel");
  const onsubmit = async (/** @type {Event} */ event) => {
    event.preventDefault();
    send.disabled = true;
    try {
      await post(path, { ...body, reason: reason.value.trim() || undefined });
      box.close();
    } catch (error) {
      replace(errorBox, errorText(error));
      send.disabled = false;
    }
    dispatchEvent(new Event("action-sent"));
  };
  const buttons = h("div", { class: "buttons" }, send, cancel);
  const form = h(
    "form",
    { onsubmit },
    field("Reason, for the audit log", reason),
    errorBox,
    buttons,
  );
  const box = dialog(title, describe(), form);
}
