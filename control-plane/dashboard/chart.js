// Each pod's permits over time, stacked under the cap's line.

import { h } from "./dom.js";
import { LONGEST_MS } from "./past.js";

const HEIGHT = 320;
const MARGIN = { top: 26, right: 6, bottom: 22, left: 44 };
const SHORTEST_MS = 30_000;
const GLYPH_WIDTH = 11;
const HEADROOM = 1.15;
/** Demand far above the cap has only this part of the height, on a log scale, so that the bands keep the rest. */
const DEMAND_PART = 0.3;
const LINEAR_UP_TO = 1.6;

export const GLYPHS = new Map([
  ["join", "▲"],
  ["exit", "▼"],
  ["expiry", "✕"],
  ["eviction", "⊘"],
  ["election", "★"],
  ["cap", "◆"],
  ["pause", "‖"],
  ["resume", "▶"],
]);

/** @typedef {import("./past.js").Point} Point */

/**
 * @param {import("./past.js").Past} past
 * @param {number} now
 */
export function windowStart(past, now) {
  return Math.max(now - LONGEST_MS, Math.min(past.points[0]?.time ?? now, now - SHORTEST_MS));
}

/**
 * @param {import("./past.js").Past} past
 * @param {import("./past.js").Band[]} bands
 * @param {{ from: number, now: number, width: number }} frame
 * @param {string} inUse What the line of the permits in use is called.
 */
export function chart(past, bands, { from, now, width }, inUse) {
  const points = past.points.filter((_, index) => (past.points[index + 1]?.time ?? now) >= from);
  const most = Math.max(1, ...points.map((point) => Math.max(point.cap, point.inFlight)));
  const { height, marks: countMarks } = scale(most, Math.max(most, ...points.map((point) => point.demand)));
  const [left, right, floor] = [MARGIN.left, width - MARGIN.right, HEIGHT - MARGIN.bottom];
  const x = (/** @type {number} */ time) =>
    round(left + (right - left) * Math.min(1, Math.max(0, (time - from) / (now - from))));
  const y = (/** @type {number} */ count) => round(floor - (floor - MARGIN.top) * height(count));
  /** A value holds until the next point. @param {(point: Point) => number} value */
  const steps = (value) =>
    points.flatMap((point, index) => [
      `${x(point.time)},${y(value(point))}`,
      `${x(points[index + 1]?.time ?? now)},${y(value(point))}`,
    ]);

  // Just after an election pods count at the most that they could hold, which is more than they do.
  const held = (/** @type {Point} */ point) => Math.min(point.granted, Math.max(point.cap, point.inFlight));
  /** @type {(point: Point, count: number) => number} */
  const stacked = (point, count) =>
    (bands.slice(0, count).reduce((sum, { id }) => sum + (point.leases.get(id)?.permits ?? 0), 0) * held(point)) /
    (point.granted || 1);
  const edges = [
    ...bands.map((_, count) => steps((point) => stacked(point, count))),
    steps((point) => stacked(point, bands.length)),
    steps(held),
  ];
  const areas = [...bands, { pod: "other pods", colour: "rest" }].map(({ pod, colour }, index) => {
    const outline = [...(edges[index + 1] ?? []), ...[...(edges[index] ?? [])].reverse()];
    return h("path", { class: `band band-${colour}`, d: `M${outline.join("L")}Z` }, h("title", {}, pod));
  });
  /** @type {(kind: string, value: (point: Point) => number | undefined) => { kind: string, d: string }} */
  const line = (kind, value) => {
    const has = (/** @type {Point | undefined} */ point) => point !== undefined && value(point) !== undefined;
    const corners = steps((point) => value(point) ?? 0).map((corner, index) => {
      const isJoined = index % 2 === 1 || has(points[(index >> 1) - 1]);
      return has(points[index >> 1]) ? (isJoined ? "L" : "M") + corner : "";
    });
    return { kind, d: corners.join("") };
  };
  const pauses = points.flatMap((point, index) =>
    point.paused
      ? [`M${x(point.time)},${MARGIN.top}H${x(points[index + 1]?.time ?? now)}V${floor}H${x(point.time)}Z`]
      : [],
  );

  const counts = countMarks.flatMap((count) => [
    h("line", { class: "grid", x1: left, x2: right, y1: y(count), y2: y(count) }),
    h(
      "text",
      { x: left - 6, y: y(count) + 4, "text-anchor": "end" },
      count.toLocaleString("en", { notation: "compact" }),
    ),
  ]);
  const times = ticks((now - from) / 1000, width / 130, [1, 3, 6]).map((ago) =>
    h(
      "text",
      { x: x(now - 1000 * ago), y: HEIGHT - 5, "text-anchor": ago ? "middle" : "end" },
      ago ? `−${ago} s` : "now",
    ),
  );
  let lastGlyph = Number.NEGATIVE_INFINITY;
  const marks = past.events
    .filter((event) => Date.parse(event.time) >= from)
    .map(({ time, kind, text }) => {
      const at = x(Date.parse(time));
      const row = at - lastGlyph < GLYPH_WIDTH ? 0 : 1;
      if (row) lastGlyph = at;
      const stem = h("line", { class: "mark", x1: at, x2: at, y1: MARGIN.top, y2: floor });
      return h(
        "g",
        {},
        h("title", {}, text),
        stem,
        h("text", { class: "glyph", x: at, y: 10 + 11 * row }, GLYPHS.get(kind) ?? "•"),
      );
    });

  const lines = [
    line("cap", (point) => point.cap),
    line("target", (point) => point.softTarget),
    line("demand", (point) => point.demand),
    line("", (point) => point.inFlight),
  ];
  const drawn = points.length > 0 && [
    ...areas,
    h("path", { class: "paused", d: pauses.join("") }),
    // Halos go first and thin lines last, so that lines which run together all show.
    ...lines.map(({ d }) => h("path", { class: "halo", d })),
    ...lines.map(({ kind, d }) => h("path", { class: `line ${kind}`, d })),
  ];
  const label = "Each pod's permits over time. The tables below have the same figures, and the events.";
  const svg = h(
    "svg",
    { class: "chart", role: "img", "aria-label": label },
    h("g", {}, ...counts, ...times),
    h("g", {}, ...(drawn || [])),
    h("g", {}, ...marks),
  );
  return [svg, legend(points, inUse)];
}

/**
 * Where each count is, from 0 at the floor to 1 at the top, and the counts to label.
 * @param {number} most Of the cap and the calls in flight.
 * @param {number} demand At its highest, and at least that.
 */
function scale(most, demand) {
  const isLinear = demand <= LINEAR_UP_TO * most;
  const top = HEADROOM * (isLinear ? demand : most);
  const part = isLinear ? 0 : DEMAND_PART;
  /** @param {number} count */
  const height = (count) =>
    count <= top || isLinear
      ? ((1 - part) * count) / top
      : 1 - part + (part * Math.log(count / top)) / Math.log(demand / top);
  return { height, marks: [...ticks(top, 5, [1, 2, 5]), ...(isLinear ? [] : [demand])] };
}

/**
 * @param {Point[]} points
 * @param {string} inUse
 */
function legend(points, inUse) {
  const last = points.at(-1);
  /** @type {(kind: string, text: string) => import("./dom.js").Description} */
  const key = (kind, text) => h("li", {}, h("span", { class: `key ${kind}` }), text);
  const lines = last
    ? [
        key("cap", `cap ${last.cap}`),
        key("", `${inUse} ${last.inFlight}`),
        key("demand", `demand ${last.demand}`),
        points.some((point) => point.softTarget) && key("target", `soft target ${last.softTarget ?? "lifted"}`),
        points.some((point) => point.paused) && key("paused", "paused by the vendor"),
      ]
    : [];
  return h(
    "ul",
    { class: "legend" },
    ...lines,
    ...[...GLYPHS].map(([kind, glyph]) => h("li", { class: "note" }, `${glyph} ${kind}`)),
  );
}

/**
 * Round numbers from 0 up.
 * @param {number} end
 * @param {number} most
 * @param {number[]} leadingDigits
 */
function ticks(end, most, leadingDigits) {
  const candidates = [0, 1, 2, 3, 4, 5, 6].flatMap((power) => leadingDigits.map((digit) => digit * 10 ** power));
  const step = candidates.find((candidate) => end / candidate <= most) ?? end;
  return Array.from({ length: Math.floor(end / step) + 1 }, (_, index) => index * step);
}

/** @param {number} pixels */
function round(pixels) {
  return Math.round(pixels * 10) / 10;
}
