// One limit's last few minutes: what the leader remembered, and all that this page has seen since.

export const LONGEST_MS = 300_000;
const BANDS = 10;
/** A finer chart could not be told apart. */
const MIN_STEP_MS = 400;
const MAX_EVENTS = 300;

/**
 * @typedef {object} Point
 * @property {number} time
 * @property {number} cap
 * @property {number} granted
 * @property {number} inFlight
 * @property {number} demand
 * @property {number | undefined} softTarget
 * @property {boolean} paused
 * @property {Map<string, Lease>} leases By id.
 */

/** @typedef {{ id: string, pod: string, colour: number }} Band */

export class Past {
  /** @type {Point[]} */
  points = [];
  /** @type {LimitEvent[]} */
  events = [];
  /** @type {Map<string, Band>} */
  #bands = new Map();

  /**
   * @param {Sample[]} samples
   * @param {LimitEvent[]} events
   */
  add(samples, events) {
    for (const {
      time,
      maxConcurrent = 0,
      granted = 0,
      inFlight = 0,
      demand = 0,
      softTarget,
      paused = false,
      leases = [],
    } of samples) {
      const byId = new Map(leases.map((lease) => [lease.id, lease]));
      const point = {
        time: Date.parse(time),
        cap: maxConcurrent,
        granted,
        inFlight,
        demand,
        softTarget,
        paused,
        leases: byId,
      };
      const last = this.points.at(-1);
      if (!last || point.time >= last.time + MIN_STEP_MS) this.points.push(point);
      else if (point.time >= last.time) Object.assign(last, { ...point, time: last.time });
      // The last point before the window says how the window began.
      while ((this.points[1]?.time ?? point.time) < point.time - LONGEST_MS) this.points.shift();
    }
    const merged = new Map([...this.events, ...events].map((event) => [event.time + event.kind, event]));
    this.events = [...merged.values()].sort((a, b) => Date.parse(a.time) - Date.parse(b.time)).slice(-MAX_EVENTS);
  }

  /**
   * The pods that have had most permits from some time on, oldest first. Each keeps its colour while it is among them.
   * @param {number} from
   * @returns {Band[]}
   */
  bands(from) {
    /** @type {Map<string, { pod: string, weight: number }>} */
    const seen = new Map();
    this.points.forEach((point, index) => {
      const next = this.points[index + 1];
      if (next && next.time < from) return;
      for (const { id, pod = "", permits } of point.leases.values()) {
        // Who holds permits now matters most, and a band is not given up for a near tie.
        const weight = permits * (next ? 1 : this.points.length) * (this.#bands.has(id) ? 2 : 1);
        if (weight > 0) seen.set(id, { pod, weight: weight + (seen.get(id)?.weight ?? 0) });
      }
    });
    const largest = [...seen].sort(([, a], [, b]) => b.weight - a.weight).slice(0, BANDS);
    largest.sort(([a], [b]) => Number(a) - Number(b));
    const taken = largest.map(([id]) => this.#bands.get(id)?.colour);
    const unused = [...Array(BANDS).keys()].filter((colour) => !taken.includes(colour));
    const bands = largest.map(([id, { pod }], index) => ({ id, pod, colour: taken[index] ?? unused.shift() ?? 0 }));
    this.#bands = new Map(bands.map((band) => [band.id, band]));
    return bands;
  }
}
