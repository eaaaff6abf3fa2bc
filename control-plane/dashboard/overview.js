// All the limits, the most troubled first, and the cluster's members.

import { h, permitBar, table } from "./dom.js";
import { refusedPercent } from "./figures.js";

const MAX_ROWS = 200;
const TROUBLES = [
  "restored",
  "outdated",
  "outage",
  "unanswered",
  "vendor_paused",
  "timing_out",
  "pushback",
  "slow_vendor",
  "saturated",
  "paused",
  "lowering",
  "tightening",
  "silent",
  "refusing",
  "held_back",
];
const ORDER = [...TROUBLES, "observing", "healthy", "unused"];

/** @param {Limit} limit */
export function tone(limit) {
  return TROUBLES.includes(limit.condition) ? "trouble" : "";
}

/** @param {string} name */
export function howToCreate(name) {
  return h("pre", {}, `fleetcap limit set ${name} --max-concurrent 50`);
}

/** @param {import("./feed.js").Feed} feed */
export function overviewPage(feed) {
  return [
    h("section", {}, ...(feed.hasData ? limits([...feed.limits.values()]) : [])),
    h("section", {}, ...cluster(feed.cluster)),
  ];
}

/** @param {Limit[]} all */
function limits(all) {
  if (all.length === 0) {
    return [h("h1", {}, "No limits yet"), h("p", {}, "Make one, and it appears here:"), howToCreate("fraud-vendor")];
  }
  // By the order of magnitude of the refusals, so that rows do not keep changing places.
  const pain = (/** @type {Limit} */ limit) => Math.floor(Math.log10(1 + limit.recentlyRefused));
  all.sort(
    (a, b) =>
      ORDER.indexOf(a.condition) - ORDER.indexOf(b.condition) || pain(b) - pain(a) || (a.name < b.name ? -1 : 1),
  );
  const rows = all
    .slice(0, MAX_ROWS)
    .map((limit) => [
      h(
        "span",
        {},
        h("a", { href: `#${limit.name}` }, limit.name),
        limit.also && h("span", { class: "note" }, ` also ${limit.also.join(", ")}`),
      ),
      limit.maxRate ? `${limit.inFlight} of ${limit.maxRate}` : `${limit.inFlight} / ${limit.maxConcurrent}`,
      permitBar(limit.permitStates, ""),
      limit.pods,
      limit.waiting,
      refusedPercent(limit.activity),
      h("span", { class: tone(limit) }, limit.summary),
    ]);
  return [
    h("h1", {}, "Limits"),
    table("limits", ["Limit", "#Used / cap", "Permits?", "#Pods?", "#Waiting", "#Refused", "~State"], rows),
    all.length > MAX_ROWS &&
      h(
        "p",
        { class: "note" },
        `${all.length - MAX_ROWS} more are less troubled. To see one, add #NAME to the address.`,
      ),
  ];
}

/** @param {Cluster} status */
function cluster({ leader, term, members = [] }) {
  const rows = members.map(({ nodeId, address = "?", role, reachable, lag = "?", version = "?" }) => [
    nodeId,
    role,
    reachable === false ? h("span", { class: "trouble" }, "no") : reachable ? "yes" : "?",
    lag,
    address,
    version,
  ]);
  return members.length === 0
    ? []
    : [
        h(
          "h2",
          { class: leader ? "" : "trouble" },
          leader ? `Cluster: node ${leader} leads term ${term}` : "Cluster: no leader",
        ),
        table("members", ["Node", "Role", "Reachable", "#Lag", "Address?", "Version?"], rows),
      ];
}

/**
 * What concerns every limit: trouble in the cluster, and other nodes to look at if this one is lost.
 * @param {import("./feed.js").Feed} feed
 */
export function notice(feed) {
  if (!feed.staleness()) return [feed.limits.values().next().value?.clusterWarning];
  const links = feed.dashboards
    .filter(({ httpAddress }) => httpAddress !== location.host)
    .flatMap(({ nodeId, httpAddress }, index) => [
      index > 0 ? ", " : "Every node has this page. Try ",
      h("a", { href: `${location.protocol}//${httpAddress}/${location.hash}` }, `node ${nodeId} at ${httpAddress}`),
    ]);
  return [...links, links.length > 0 ? ". " : "", "In a terminal, try: fleetcap cluster status"];
}
