// Asking an operator to confirm an order, and for the reason that goes into the audit log.

import { post } from "./api.js";
import { dialog, field, h, replace } from "./dom.js";
import { sentence } from "./format.js";

/**
 * @typedef {object} Order
 * @property {string} verb
 * @property {string} title
 * @property {() => Child} describe What it is about, since the page may have moved under the click.
 * @property {string} path
 * @property {object} [body]
 * @property {"primary" | "danger"} [tone]
 */

/** @param {Order} order */
export function orderButton(order) {
  const key = `${order.path} ${JSON.stringify(order.body)}`;
  const onclick = () => confirmOrder(order);
  return h("button", { type: "button", class: order.tone, "data-key": key, onclick }, order.verb);
}

/** @param {Order} order */
export function confirmOrder({ verb, title, describe, path, body, tone }) {
  const reason = h("input", { maxlength: 2000, autocomplete: "off", autofocus: true });
  const [problem, send] = [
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
      replace(problem, sentence(error));
      send.disabled = false;
    }
    dispatchEvent(new Event("ordered"));
  };
  const buttons = h("div", { class: "buttons" }, send, cancel);
  const form = h(
    "form",
    { onsubmit },
    field("Reason, for the audit log", reason),
    problem,
    buttons,
  );
  const box = dialog(title, describe(), form);
}
