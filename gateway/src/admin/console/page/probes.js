// The Probes page: the recent results of each probe.

import { get } from "./api.js";
import { taskLink } from "./call.js";
import { badge, definitionList, empty, h, heading, withCode } from "./dom.js";
import { count, formatTime } from "./format.js";
import { live } from "./live.js";
import { phases, plot, regionOf } from "./plot.js";

/** @type {Record<Run["status"], "good" | "bad" | "plain">} */
const TONES = { passed: "good", failed: "bad", skipped: "plain" };

/** @param {ViewContext} visit */
export function probesView(visit) {
  /** The selected run of each probe, by the probe's name. @type {Map<string, string>} */
  const chosen = new Map();
  /** @param {{probes: Series[], warning: string | null}} results @param {() => void} redraw */
  const draw = ({ probes, warning }, redraw) => {
    const names = [...new Set(probes.map(({ name }) => name))];
    const groups = names.map((name) => probes.filter((series) => series.name === name));
    groups.sort((one, other) => Number(other.some(isFailing)) - Number(one.some(isFailing)));
    return [
      warning && h("p", { class: "warning" }, withCode(warning)),
      groups.map((regions) => card(regions, chosen, redraw)),
      !groups.length &&
        empty(withCode("There are no results yet. They appear when `reachgate probe` has run.")),
    ];
  };
  return [heading("Probes"), live(visit, () => get("probes", visit.signal), draw)];
}

/** @param {Series} series */
const isFailing = ({ results }) => results.at(-1)?.status === "failed";

/** @param {Run} run */
const keyOf = ({ name, region, time }) => JSON.stringify([name, region, time]);

/** @param {Series[]} regions @param {Map<string, string>} chosen @param {() => void} redraw */
function card(regions, chosen, redraw) {
  const [{ name }] = regions;
  const runs = regions.flatMap(({ results }) => results);
  const latest = (regions.find(isFailing) ?? regions[0]).results.at(-1);
  if (!latest) return null;
  const shown = runs.find((run) => keyOf(run) === chosen.get(name)) ?? latest;
  const cell = (/** @type {Run} */ run) => {
    const label = `${run.status} at ${formatTime(run.time)}`;
    const onchange = () => {
      chosen.set(name, keyOf(run));
      redraw();
    };
    const attributes = { title: label, "aria-label": label, "data-key": keyOf(run) };
    return h("input", {
      type: "radio",
      name,
      class: run.status,
      checked: run === shown,
      ...attributes,
      onchange,
    });
  };
  const strips = regions.map((series) => {
    const passed = series.results.filter(({ status }) => status === "passed").length;
    const passCount = h("small", {}, `${passed} of ${series.results.length} passed`);
    const cells = h("div", { class: "strip" }, series.results.map(cell));
    return [
      h("div", { class: "strip-name" }, regionOf(series), passCount),
      h("div", { class: "runs" }, cells),
    ];
  });
  const results = h("div", { role: "radiogroup", "aria-label": `Runs of ${name}` }, strips);
  return h(
    "article",
    { class: "card", "data-row": name },
    h("h2", {}, name, " ", badge(TONES[latest.status], latest.status)),
    h("div", { class: "split" }, h("div", {}, results, plot(regions)), runDetails(shown)),
  );
}

/** @param {Run} run */
function runDetails(run) {
  const { status, phase, delegation } = run;
  const details = run.details.join("\n");
  return definitionList([
    [
      "Run",
      [
        badge(TONES[status], status),
        ` ${formatTime(run.time)} UTC`,
        run.region && `, ${run.region}`,
      ],
    ],
    ["Failed in", phase],
    ["Message", withCode(run.message)],
    ["Warnings", run.warnings.map((warning) => h("div", {}, withCode(warning)))],
    ["Phases", phases(run)],
    ["Details", details && h("pre", { class: "lines", tabindex: 0 }, withCode(details))],
    [
      "Delegation",
      delegation &&
        `Of ${count(delegation.runs, "run")}: ${delegation.claimed} claimed, ${delegation.verified} verified, ${delegation.unknown} unknown`,
    ],
    ["Type", run.type],
    ["Owner", run.owner],
    ["Snapshot", run.snapshot && h("code", {}, run.snapshot)],
    ["Task", taskLink(run)],
  ]);
}
