// The sign-in form, which checks an operator's token and saves it for this tab.

import { clearToken, get, saveToken } from "./api.js";
import { errorMessage, field, h, note, replace } from "./dom.js";

/** @param {() => void} onSignedIn */
export function signInForm(onSignedIn) {
  const token = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const errorBox = h("p", { role: "alert" });
  const onsubmit = async (/** @type {Event} */ event) => {
    event.preventDefault();
    try {
      saveToken(token.value.trim());
      await get("me");
      onSignedIn();
    } catch (error) {
      clearToken();
      replace(errorBox, errorMessage(error));
      token.select();
    }
  };
  return h(
    "form",
    { class: "sign-in card", onsubmit },
    h("h1", { class: "brand" }, h("img", { src: "console/icon.svg", alt: "" }), "reachgate"),
    field("Operator token", token),
    errorBox,
    h("button", { class: "primary" }, "Sign in"),
    note(
      "Enter one of the tokens under ",
      h("code", {}, "admin.operators"),
      ". It is kept until you close this tab.",
    ),
  );
}
