// The entry point: draws the header, and shows the view that the URL names.

import { clearToken, get, hasToken } from "./api.js";
import { approvalsView } from "./approvals.js";
import { blocksView } from "./blocks.js";
import { callsView } from "./calls.js";
import { badge, empty, h, heading, replace } from "./dom.js";
import { graphView } from "./graph.js";
import { poll } from "./live.js";
import { dismissAll, dismissSuccesses, notices } from "./notices.js";
import { probesView } from "./probes.js";
import { rolloutsView } from "./rollouts.js";
import { currentRoute, href } from "./routes.js";
import { signInForm } from "./sign-in.js";
import { taskView } from "./task.js";
import { toolsView } from "./tools.js";
import { beginVisit, forgetVisits, restorePosition } from "./visits.js";
import { writesView } from "./writes.js";

/** @type {{name: string, title: string, view: (context: ViewContext) => Child, parentTab?: string}[]} */
const VIEWS = [
  { name: "", title: "Graph", view: graphView },
  { name: "calls", title: "Calls", view: callsView },
  { name: "tasks", title: "Task", view: taskView, parentTab: "calls" },
  { name: "approvals", title: "Approvals", view: approvalsView },
  { name: "writes", title: "Unknown writes", view: writesView },
  { name: "blocks", title: "Blocks", view: blocksView },
  { name: "tools", title: "Tools", view: toolsView },
  { name: "probes", title: "Probes", view: probesView },
  { name: "rollouts", title: "Rollouts", view: rolloutsView },
];
/**
 * The views whose tab shows a count of items, each with the API route and the key of those items.
 * @type {Record<string, [string, string] | undefined>}
 */
const COUNT_ROUTES = {
  approvals: ["approvals?brief", "approvals"],
  writes: ["unknown-writes", "writes"],
  blocks: ["blocks", "blocks"],
  tools: ["pins", "changed"],
};

let session = new AbortController();
let currentView = new AbortController();

function start() {
  session.abort();
  currentView.abort();
  session = new AbortController();
  forgetVisits();
  dismissAll();
  if (hasToken()) return showConsole(session.signal);
  document.title = "Sign in · reachgate";
  replace(document.body, h("main", {}, signInForm(start)));
  document.querySelector("input")?.focus();
}

/** @param {AbortSignal} signal */
function showConsole(signal) {
  const tabs = VIEWS.filter(({ parentTab }) => !parentTab).map(({ name, title }) => {
    const counter = h("span", { class: "count" });
    return { name, counter, link: h("a", { href: href(name) }, title, " ", counter) };
  });
  const [main, operatorLabel] = [h("main"), h("span", { class: "operator" })];
  const signOut = () => {
    clearToken();
    start();
  };
  const header = h(
    "header",
    {},
    h("span", { class: "brand" }, h("img", { src: "console/icon.svg", alt: "" }), "reachgate"),
    h("nav", {}, ...tabs.map(({ link }) => link)),
    operatorLabel,
    h("button", { type: "button", onclick: signOut }, "Sign out"),
  );
  replace(document.body, header, main, notices);

  const navigate = () => {
    const shown = showView(main);
    for (const { name, link } of tabs) link.ariaCurrent = name === shown ? "page" : null;
  };
  addEventListener("hashchange", navigate, { signal });
  addEventListener("signed-out", start, { signal });
  navigate();
  poll(signal, async () => {
    // Errors are ignored here, because each view shows its own.
    await Promise.allSettled([showOperator(operatorLabel), ...tabs.map(showCount)]);
  });
}

/** Shows the current view, and returns the name of its tab. @param {HTMLElement} main */
function showView(main) {
  currentView.abort();
  currentView = new AbortController();
  for (const open of document.querySelectorAll("dialog")) open.close();
  dismissSuccesses();
  const visit = beginVisit(main);
  const { name, argument, params } = currentRoute();
  const found = VIEWS.find((view) => view.name === name);
  document.title = `${found?.title ?? "Not found"} · reachgate`;
  const missing = () => [heading("Not found"), empty("The console has no such page.")];
  const context = { argument, params, signal: currentView.signal, memory: visit.memory };
  replace(main, (found?.view ?? missing)(context));
  if (!main.contains(document.activeElement)) main.querySelector("h1")?.focus();
  restorePosition(main, visit);
  return found?.parentTab ?? name;
}

/** @param {HTMLElement} operatorLabel */
async function showOperator(operatorLabel) {
  /** @type {Me} */
  const { operator, observing } = await get("me");
  replace(operatorLabel, observing && badge("warn", "observe mode"), operator);
}

/** @param {{name: string, counter: HTMLElement}} tab */
async function showCount({ name, counter }) {
  const [route, key] = COUNT_ROUTES[name] ?? [];
  if (!route || !key) return;
  /** @type {Record<string, unknown[]>} */
  const response = await get(route);
  replace(counter, response[key].length || null);
}

start();
