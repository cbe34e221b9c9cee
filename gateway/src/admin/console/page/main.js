// The frame around the views, and which one is shown.

import { forgetToken, get, hasToken } from "./api.js";
import { approvalsView } from "./approvals.js";
import { blocksView } from "./blocks.js";
import { callsView } from "./calls.js";
import { badge, empty, h, heading, replace } from "./dom.js";
import { graphView } from "./graph.js";
import { poll } from "./live.js";
import { probesView } from "./probes.js";
import { rolloutsView } from "./rollouts.js";
import { current, href } from "./routes.js";
import { signInForm } from "./sign-in.js";
import { taskView } from "./task.js";
import { writesView } from "./writes.js";

/** @type {{name: string, title: string, view: (visit: Visit) => Child, under?: string}[]} */
const VIEWS = [
  { name: "", title: "Graph", view: graphView },
  { name: "calls", title: "Calls", view: callsView },
  { name: "tasks", title: "Task", view: taskView, under: "calls" },
  { name: "approvals", title: "Approvals", view: approvalsView },
  { name: "writes", title: "Unknown writes", view: writesView },
  { name: "blocks", title: "Blocks", view: blocksView },
  { name: "probes", title: "Probes", view: probesView },
  { name: "rollouts", title: "Rollouts", view: rolloutsView },
];
/** The views whose tab counts what waits in them, each with its route. */
const COUNTED = { approvals: "approvals?brief", writes: "unknown-writes", blocks: "blocks" };

let session = new AbortController();
let visit = new AbortController();

function start() {
  session.abort();
  visit.abort();
  session = new AbortController();
  if (hasToken()) return showConsole(session.signal);
  document.title = "Sign in · reachgate";
  replace(document.body, h("main", {}, signInForm(start)));
  document.querySelector("input")?.focus();
}

/** @param {AbortSignal} signal */
function showConsole(signal) {
  const tabs = VIEWS.filter(({ under }) => !under).map(({ name, title }) => {
    const waiting = h("span", { class: "count" });
    return { name, waiting, link: h("a", { href: href(name) }, title, " ", waiting) };
  });
  const [main, who] = [h("main"), h("span", { class: "who" })];
  const signOut = () => {
    forgetToken();
    start();
  };
  const header = h(
    "header",
    {},
    h("span", { class: "brand" }, h("img", { src: "console/icon.svg", alt: "" }), "reachgate"),
    h("nav", {}, ...tabs.map(({ link }) => link)),
    who,
    h("button", { type: "button", onclick: signOut }, "Sign out"),
  );
  replace(document.body, header, main);

  const navigate = () => {
    const shown = showView(main);
    for (const { name, link } of tabs) link.ariaCurrent = name === shown ? "page" : null;
  };
  addEventListener("hashchange", navigate, { signal });
  addEventListener("signed-out", start, { signal });
  navigate();
  poll(signal, async () => {
    // Each view reports its own trouble.
    await Promise.allSettled([showOperator(who), ...tabs.map(showWaiting)]);
  });
}

/** Gives the name of the tab that it belongs to. @param {HTMLElement} main */
function showView(main) {
  visit.abort();
  visit = new AbortController();
  for (const open of document.querySelectorAll("dialog")) open.close();
  const { name, argument, params } = current();
  const found = VIEWS.find((view) => view.name === name);
  document.title = `${found?.title ?? "Not found"} · reachgate`;
  const missing = () => [heading("Not found"), empty("The console has no such page.")];
  replace(main, (found?.view ?? missing)({ argument, params, signal: visit.signal }));
  if (!main.contains(document.activeElement)) main.querySelector("h1")?.focus();
  return found?.under ?? name;
}

/** @param {HTMLElement} who */
async function showOperator(who) {
  /** @type {{operator: string, observing: boolean}} */
  const { operator, observing } = await get("me");
  replace(who, observing && badge("warn", "observe mode"), operator);
}

/** @param {{name: string, waiting: HTMLElement}} tab */
async function showWaiting({ name, waiting }) {
  const route = Object.entries(COUNTED).find(([counted]) => counted === name)?.[1];
  if (!route) return;
  /** @type {Record<string, unknown[]>} */
  const answer = await get(route);
  replace(waiting, answer[name].length || null);
}

start();
