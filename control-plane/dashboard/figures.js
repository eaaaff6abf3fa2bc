// Measurements and times as people read them.

/** With at least two digits, unless it is whole or under a tenth. @param {number} value */
export function number(value) {
  return String(Number(value.toFixed(value >= 10 ? 0 : value >= 1 ? 1 : 2)));
}

/**
 * @param {number} part
 * @param {number} whole
 */
export function percent(part, whole) {
  return `${number((100 * part) / Math.max(1, whole))}%`;
}

/** @param {Activity | undefined} recent */
export function refusedPercent(recent) {
  return recent ? percent(recent.refused, recent.admitted + recent.refused) : "0%";
}

/** @param {string} duration As protobuf's JSON writes it. */
export function measured(duration) {
  const seconds = Number.parseFloat(duration);
  return seconds < 0.9995 ? `${number(1000 * seconds)} ms` : `${number(seconds)} s`;
}

/** In the reader's zone, which it names. @param {number | string} time */
export function timeOfDay(time) {
  return new Date(time).toLocaleTimeString(undefined, { timeZoneName: "short" });
}

/**
 * How many permits a limit has now.
 * @param {Limit} limit
 */
export function capOf({ maxConcurrent = 0, rateInForce }) {
  return rateInForce ? Number.parseInt(rateInForce, 10) : maxConcurrent;
}
