// One limit's last ten seconds, as a row of figures.

import { h } from "./dom.js";
import { measured, number, percent, refusedPercent } from "./figures.js";

/** @param {Limit} limit */
export function activity({ activity: recent, softTarget }) {
  if (!recent) return h("p", { id: "activity", class: "note" }, "No calls in the last 10 s");
  const ended = recent.ok + recent.pushedBack + recent.failed + recent.timedOut;
  /** @type {(label: string, value: string | number | undefined, usual?: string) => import("./dom.js").Child} */
  const figure = (label, value, usual) =>
    value !== undefined &&
    h("div", {}, h("dt", {}, label), h("dd", {}, h("b", {}, value), usual && h("small", {}, `usually ${usual}`)));
  /** @type {(label: string, calls: number) => import("./dom.js").Child} */
  const outcome = (label, calls) => ended > 0 && figure(label, percent(calls, ended));
  return h(
    "dl",
    { id: "activity", "aria-label": "The last 10 seconds" },
    figure("Calls a second", number(recent.callRate), recent.usualCallRate ? number(recent.usualCallRate) : undefined),
    figure(
      "Call time",
      recent.callTime && measured(recent.callTime),
      recent.usualCallTime && measured(recent.usualCallTime),
    ),
    figure("Wait", measured(recent.waitTime)),
    figure("Refused", refusedPercent(recent)),
    outcome("Ok", recent.ok),
    outcome("Pushed back", recent.pushedBack),
    outcome("Failed", recent.failed),
    outcome("Timed out", recent.timedOut),
    figure("Soft target", softTarget),
  );
}
