// Renders the account of a decision: what refused or held the call, then what allowed each hop.

import { h, withCode } from "./dom.js";

/** @param {Ground[]} account */
export function accountList(account) {
  const item = (/** @type {Ground} */ { stops, heading, at, text, is_outdated }) =>
    h(
      "li",
      { class: stops ? "ground stops" : "ground" },
      h("p", {}, h("span", {}, withCode(heading)), at.map(place)),
      text && (at.length ? h("pre", {}, text) : h("p", {}, withCode(text))),
      is_outdated && h("small", {}, "The policy files have changed since."),
    );
  return account.length > 0 && h("ol", { class: "account" }, account.map(item));
}

/** The gateway's account of a call, or else what the record alone says. @param {Call} call */
export function accountOf({ account, stopped_by, policies }) {
  if (account) return account;
  /** @type {Ground[]} */
  const grounds = stopped_by ? [{ stops: true, heading: "Stopped by", ...stopped_by }] : [];
  const at = policies.filter((line) => !stopped_by?.at.includes(line));
  if (at.length) grounds.push({ stops: false, heading: "Matched in the policy", at });
  return grounds;
}

/** @param {string} at A `file:line`. */
const place = (at) => [" ", h("code", { class: "name", title: at }, at.split(/[\\/]/).at(-1))];
