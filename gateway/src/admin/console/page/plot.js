// Charts of a probe's timings.

import { h, svg } from "./dom.js";
import { duration, formatTime } from "./format.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [640, 190, 62, 12, 12, 26];
const COLOURS = 4;

/** @param {Series} series */
export const regionOf = ({ region }) => region ?? "no region";

/** Plots the duration of each run, with one line for each region. @param {Series[]} regions */
export function plot(regions) {
  const timed = (/** @type {Series} */ { results }) =>
    results.filter((r) => r.timings.total !== null);
  const runs = regions.flatMap(timed);
  if (!runs.length) return null;
  const times = runs.map(({ time }) => Date.parse(time));
  const [first, last] = [Math.min(...times), Math.max(...times)];
  const top = roundUp(Math.max(...runs.map(({ timings }) => timings.total ?? 0)));
  const x = (/** @type {Run} */ { time }) =>
    LEFT +
    (WIDTH - LEFT - RIGHT) * (last > first ? (Date.parse(time) - first) / (last - first) : 1);
  const y = (/** @type {number | null} */ ms) =>
    TOP + (HEIGHT - TOP - BOTTOM) * (1 - (ms ?? 0) / top);

  const grid = [0, top / 2, top].map((ms) => [
    svg("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(ms), y2: y(ms) }),
    svg("text", { x: LEFT - 8, y: y(ms) + 4, "text-anchor": "end" }, duration(ms)),
  ]);
  const stamp = (/** @type {number} */ time) => formatTime(new Date(time).toISOString());
  const ends = [
    last > first && svg("text", { x: LEFT, y: HEIGHT - 6 }, stamp(first)),
    svg("text", { x: WIDTH - RIGHT, y: HEIGHT - 6, "text-anchor": "end" }, `${stamp(last)} UTC`),
  ];
  const lines = regions.map((series, index) => {
    const points = timed(series).map((run) => `${x(run)},${y(run.timings.total)}`);
    const dots = timed(series).map((run) => {
      const radius = run.status === "failed" ? 4.5 : 2.5;
      return svg("circle", { cx: x(run), cy: y(run.timings.total), r: radius, class: run.status });
    });
    const line = svg("polyline", { points: points.join(" ") });
    return svg("g", { class: `region-${index % COLOURS}` }, line, dots);
  });
  const label = `Time taken, by region: ${regions.map(regionOf).join(", ")}`;
  const attributes = { class: "plot", role: "img", "aria-label": label };
  const legend = regions.map((s, index) =>
    h("li", { class: `region-${index % COLOURS}` }, regionOf(s)),
  );
  return [
    svg("svg", { ...attributes, viewBox: `0 0 ${WIDTH} ${HEIGHT}` }, grid, ends, lines),
    h("ul", { class: "legend" }, legend),
  ];
}

/** Rounds up to 1, 2 or 5 times a power of ten. @param {number} ms */
function roundUp(ms) {
  const power = 10 ** Math.floor(Math.log10(Math.max(ms, 1)));
  return power * ([1, 2, 5].find((step) => step * power >= ms) ?? 10);
}

/**
 * Draws one run's phases as bars on a time axis. "First byte", "Reply" and "Tool" all start when
 * the request is sent.
 */
export function phases(/** @type {Run} */ { timings }) {
  const { dns, tcp, tls, first_byte, reply, tool, total } = timings;
  const connected = (dns ?? 0) + (tcp ?? 0) + (tls ?? 0);
  /** @type {[string, number, number | null][]} */
  const all = [
    ["DNS", 0, dns],
    ["TCP", dns ?? 0, tcp],
    ["TLS", (dns ?? 0) + (tcp ?? 0), tls],
    ["First byte", connected, first_byte],
    ["Reply", connected, reply],
    ["Tool", connected, tool],
    ["Total", 0, total],
  ];
  const span = Math.max(0.001, ...all.map(([, start, ms]) => start + (ms ?? 0)));
  const rows = all.map(([name, start, ms]) => {
    if (ms === null) return null;
    const bar = h("span", { class: "bar" });
    bar.style.setProperty("--start", String(start / span));
    bar.style.setProperty("--length", String(ms / span));
    const track = h("span", { class: "track" }, bar);
    return h("li", {}, h("span", {}, name), h("span", {}, duration(ms)), track);
  });
  return rows.some(Boolean) && h("ul", { class: "phases", "aria-label": "Phases" }, rows);
}
