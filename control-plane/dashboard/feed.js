// Keeps the latest picture from the node, and knows when that is stale.

import { capOf, timeOfDay } from "./figures.js";
import { Past } from "./past.js";

/** The node speaks once a second, or within three during an election. */
const SILENCE_MS = 3500;
const RETRY_MS = 1000;
/** A larger step of the leader's clock is a correction, or another leader's clock. */
const CLOCK_STEP_MS = 1000;

export class Feed {
  /** @type {Map<string, Limit>} */
  limits = new Map();
  /** @type {Cluster} */
  cluster = {};
  /** The members whose HTTP port is known. @type {Member[]} */
  dashboards = [];
  past = new Past();
  hasData = false;
  /** @type {EventSource | undefined} */
  #source;
  #interruption = "";
  #heardAt = performance.now();
  #openedAt = Number.NEGATIVE_INFINITY;
  /** When the picture was last known to be current. */
  #currentAt = performance.now();
  /** How far the leader's clock is ahead of this page's. */
  #offset = Date.now() - performance.now();

  /**
   * @param {string} name One limit's, or empty for all.
   * @param {() => void} changed
   */
  constructor(name, changed) {
    this.name = name;
    this.changed = changed;
    this.tend();
  }

  /** The time by the leader's clock. It stands still while the picture is stale. */
  now() {
    return this.#offset + (this.staleness() ? this.#currentAt : performance.now());
  }

  /** Why the picture cannot be trusted, or nothing. */
  staleness() {
    const cause = performance.now() - this.#heardAt > SILENCE_MS ? "this node does not answer" : this.#interruption;
    const since = timeOfDay(Date.now() - performance.now() + this.#currentAt);
    return cause && `${cause}${this.hasData ? ` (as of ${since})` : ""}`;
  }

  /** A hidden page lets go of its stream, since a browser allows each host only six. */
  tend() {
    const now = performance.now();
    if (document.hidden || now - Math.max(this.#heardAt, this.#openedAt) > SILENCE_MS) this.close();
    if (!this.#source && !document.hidden && now - this.#openedAt > RETRY_MS) this.#open();
  }

  close() {
    this.#source?.close();
    this.#source = undefined;
  }

  #open() {
    // Credentials in the page's own address would make the browser refuse a relative one.
    const source = new EventSource(new URL(`dashboard/events?${this.name}`, location.origin + location.pathname));
    /** @type {<T>(kind: string, take: (message: T) => void) => void} */
    const on = (kind, take) =>
      source.addEventListener(kind, (event) => {
        take(JSON.parse(event.data));
        this.#heardAt = performance.now();
        if (!this.#interruption) this.#currentAt = this.#heardAt;
        this.changed();
      });
    on("first", (/** @type {Batch} */ batch) => {
      this.limits.clear();
      this.hasData = true;
      this.#interruption = "";
      this.#take(batch);
    });
    on("change", (/** @type {Batch} */ batch) => {
      // The leader has the past by its new clock, and sends it again on a new stream.
      const step = Date.parse(batch.limits?.[0]?.asOf ?? "") - this.now();
      if (!this.name || !(Math.abs(step) > CLOCK_STEP_MS)) return this.#take(batch);
      this.past = new Past();
      this.close();
      this.#open();
    });
    on("cluster", (/** @type {Cluster} */ cluster) => {
      this.cluster = cluster;
      const known = (cluster.members ?? []).filter((member) => /^[\w.:[\]-]+$/.test(member.httpAddress ?? ""));
      if (known.length > 0) this.dashboards = known;
    });
    on("interrupted", (/** @type {string} */ cause) => {
      this.#interruption = cause.replace("; watch again", "");
    });
    source.addEventListener("error", () => {
      this.#interruption = "this node cannot be reached";
      this.close();
      this.changed();
    });
    this.#source = source;
    this.#openedAt = performance.now();
  }

  /** @param {Batch} batch */
  #take(batch) {
    this.past.add(batch.timeline?.samples ?? [], batch.timeline?.events ?? []);
    for (const name of batch.deleted ?? []) this.limits.delete(name);
    for (const limit of batch.limits ?? []) {
      this.limits.set(limit.name, limit);
      this.#offset = Date.parse(limit.asOf) - performance.now();
      const sample = { ...limit, maxConcurrent: capOf(limit), time: limit.asOf, paused: Boolean(limit.pausedFor) };
      if (this.name) this.past.add([sample], limit.events ?? []);
    }
  }
}
