import { forgetToken, get, keepToken } from "./api.js";
import { field, h, note, replace } from "./dom.js";
import { sentence } from "./format.js";

/** @param {() => void} onSignedIn */
export function signInForm(onSignedIn) {
  const token = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const problem = h("p", { role: "alert" });
  const onsubmit = async (/** @type {Event} */ event) => {
    event.preventDefault();
    keepToken(token.value.trim());
    try {
      await get("me");
      onSignedIn();
    } catch (error) {
      forgetToken();
      replace(problem, sentence(error));
      token.select();
    }
  };
  return h(
    "form",
    { class: "sign-in card", onsubmit },
    h("h1", { class: "brand" }, h("img", { src: "console/icon.svg", alt: "" }), "reachgate"),
    field("Operator token", token),
    problem,
    h("button", { class: "primary" }, "Sign in"),
    note("One of the tokens under ", h("code", {}, "admin.operators"), ". This tab keeps it."),
  );
}
