// One limit: its state, where its permits are, its chart, and its pods, classes, keys and events.

import { activity } from "./activity.js";
import { chart, GLYPHS, windowStart } from "./chart.js";
import { h, name, permitBar, permitParts, seconds, table } from "./dom.js";
import { capOf, measured, timeOfDay } from "./figures.js";
import { howToCreate, tone } from "./overview.js";

const EVENTS_SHOWN = 10;

/** @param {Limit} limit */
const useHeader = (limit) => ["#Permits", limit.maxRate ? "#Spent" : "#In flight", "#Waiting", "#Demand"];

/** @param {Use} use */
const useCells = (use) => [use.granted, use.inFlight, use.waiting, use.demand];

/**
 * @param {import("./feed.js").Feed} feed
 * @param {number} width
 */
export function limitPage(feed, width) {
  const limit = feed.limits.get(feed.name);
  if (!limit) return feed.hasData ? [h("h1", {}, `There is no limit called ${feed.name}`), howToCreate(feed.name)] : [];
  const now = feed.now();
  const from = windowStart(feed.past, now);
  const bands = feed.past.bands(from);
  const reverts = limit.revertsAt
    ? `. A temporary change ends at ${new Date(limit.revertsAt).toLocaleString(undefined, { timeZoneName: "short" })}`
    : "";
  const fairness = limit.fairness ? `, fairness ${limit.fairness}` : "";
  const reaction = limit.onPushback ? `, on_pushback ${limit.onPushback}` : "";
  const margin = limit.rateMargin ? `, rate_margin ${limit.rateMargin}` : "";
  const counts = limit.counts === "cost" ? ", counts cost" : "";
  const cap = limit.maxRate
    ? `Rate ${limit.maxRate}${margin}, lease_ttl ${limit.leaseTtl}`
    : `Cap ${limit.maxConcurrent}, lease_ttl ${limit.leaseTtl}, grace ${limit.grace}, on_outage ${limit.onOutage}`;
  return [
    h("h1", { id: "summary", class: tone(limit) }, limit.summary),
    h("p", { class: "note" }, `${cap}${counts}${fairness}${reaction}${reverts}`),
    h("p", { id: "links" }, ...links("Each call also takes", limit.also), ...links("Linked from", limit.linkedFrom)),
    activity(limit),
    permitBar(limit.permitStates, "large"),
    permitLegend(limit),
    h("h2", {}, "Permits by pod"),
    ...chart(feed.past, bands, { from, now, width }, limit.maxRate ? "spent" : "in flight"),
    h("section", {}, ...pauses(limit)),
    h("section", {}, ...pods(limit, bands)),
    h("section", {}, ...classes(limit)),
    h("section", {}, ...keys(limit)),
    h("section", {}, ...events(feed.past.events)),
  ];
}

/**
 * @param {string} words
 * @param {string[] | undefined} names
 */
function links(words, names = []) {
  return names.flatMap((each, index) => [index > 0 ? ", " : `${words} `, h("a", { href: `#${each}` }, each)]);
}

/** @param {Limit} limit */
function permitLegend(limit) {
  const { permitStates, rateInForce } = limit;
  const { inUse, recalling } = permitStates;
  /** @type {(kind: string, count: number, words: string) => import("./dom.js").Child[]} */
  const part = (kind, count, words) => [h("span", { class: `swatch ${kind}` }), h("b", {}, count), ` ${words}`];
  // A permit that is being recalled is still under a call.
  const recalled = recalling > 0 ? [", of which ", ...part("recalling", recalling, "being recalled")] : [];
  const parts = [
    h("li", {}, ...part("in-use", inUse + recalling, rateInForce ? "spent" : "in use"), ...recalled),
    ...permitParts(permitStates)
      .filter(([kind]) => kind !== "in-use" && kind !== "recalling")
      .map((each) => h("li", {}, ...part(...each))),
  ];
  const over = permitStates.overCap > 0 ? ` and ${permitStates.overCap} over it` : "";
  return h(
    "ul",
    { id: "permits", class: "legend" },
    ...parts,
    h("li", { class: "note" }, `= the ${rateInForce ? "rate" : "cap"} of ${rateInForce ?? capOf(limit)}${over}`),
  );
}

/**
 * @param {Limit} limit
 * @param {import("./past.js").Band[]} bands
 */
function pods(limit, bands) {
  const shown = limit.leases ?? [];
  const others = limit.pods - shown.length;
  /** @type {(colour: number | string, text: string) => import("./dom.js").Child} */
  const label = (colour, text) => h("span", {}, h("span", { class: `swatch band band-${colour}` }), name(text));
  const rows = (others > 0 ? [...shown].sort((a, b) => b.permits - a.permits) : shown).map((lease) => [
    label(
      bands.find((band) => band.id === lease.id)?.colour ?? "rest",
      [lease.pod, lease.program && `(${lease.program})`].filter(Boolean).join(" "),
    ),
    ...useCells({ ...lease, granted: lease.permits }),
    lease.state === "active"
      ? "active"
      : h("span", { class: "trouble" }, `${lease.state}, expires in ${seconds(lease.expiresIn)}`),
    measured(lease.waited ?? "0s"),
    lease.id,
  ]);
  /** @type {(total: number, field: "permits" | "inFlight" | "waiting" | "demand") => number} */
  const rest = (total, field) => Math.max(0, total - shown.reduce((sum, lease) => sum + lease[field], 0));
  if (others > 0) {
    const use = [
      rest(limit.granted, "permits"),
      rest(limit.inFlight, "inFlight"),
      rest(limit.waiting, "waiting"),
      rest(limit.demand, "demand"),
    ];
    rows.push([label("rest", `${others} more pods`), ...use, "", "", ""]);
  }
  return limit.pods > 0
    ? [
        h("h2", {}, `Pods (${limit.pods})`),
        table("pods", ["Pod", ...useHeader(limit), "State", "#Waited", "#Lease"], rows),
      ]
    : [];
}

/** @param {Limit} limit */
function pauses({ keyPauses = [], pausedKeys }) {
  const rows = keyPauses.map(({ key, pausedFor }) => [key ? name(key) : "(no key)", seconds(pausedFor)]);
  return rows.length > 0
    ? [h("h2", {}, `Paused keys (${pausedKeys})`), table("pauses", ["Key", "#Resumes in"], rows)]
    : [];
}

/** @param {Limit} limit */
function classes(limit) {
  const rows = (limit.classUsage ?? []).map((usage) => {
    const settings = limit.classes?.find((it) => it.name === usage.name);
    return [
      usage.name ?? "(no class)",
      ...useCells(usage),
      usage.refused,
      settings?.reserved ?? 0,
      settings?.lendable ?? 0,
      settings?.max ?? "none",
    ];
  });
  return rows.length > 0
    ? [
        h("h2", {}, "Classes"),
        table("classes", ["Class", ...useHeader(limit), "#Refused", "#Reserved", "#Lendable", "#Max"], rows),
      ]
    : [];
}

/** @param {Limit} limit */
function keys(limit) {
  const overrides = new Map(Object.entries(limit.keyOverrides ?? {}));
  const rows = (limit.busiestKeys ?? []).map(({ name: key = "", ...use }) => [
    name(key),
    ...useCells(use),
    overrides.get(key) ?? limit.perKeyMax ?? "none",
  ]);
  return rows.length > 0
    ? [h("h2", {}, `Busiest keys (of ${limit.keys})`), table("keys", ["Key", ...useHeader(limit), "#Max"], rows)]
    : [];
}

/** @param {LimitEvent[]} all */
function events(all) {
  const rows = all
    .slice(-EVENTS_SHOWN)
    .reverse()
    .map(({ time, kind, text }) => [timeOfDay(time), `${GLYPHS.get(kind) ?? ""} ${kind}`, h("bdi", {}, text)]);
  return [h("h2", {}, "Events"), table("events", ["Time", "Kind", "~What"], rows)];
}
