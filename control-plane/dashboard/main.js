// Shows the page that the address names, and draws it again whenever its data or the time has moved.

import { patch } from "./dom.js";
import { Feed } from "./feed.js";
import { limitPage } from "./limit.js";
import { notice, overviewPage } from "./overview.js";

const REDRAW_MS = 500;

/** @param {string} id */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @type {Feed | undefined} */
let feed;
let frameAskedFor = false;

function draw() {
  frameAskedFor = false;
  if (!feed) return;
  const staleness = feed.staleness();
  const freshness = staleness ? `Stale: ${staleness}` : feed.hasData ? "Live" : "Connecting";
  document.body.classList.toggle("stale", Boolean(staleness));
  patch(byId("freshness"), [freshness]);
  patch(byId("notice"), notice(feed));
  const page = feed.name ? limitPage(feed, byId("view").clientWidth) : overviewPage(feed);
  patch(byId("view"), page);
}

function drawSoon() {
  if (!frameAskedFor) requestAnimationFrame(draw);
  frameAskedFor = true;
}

function open() {
  const name = /^#[a-z0-9._-]{1,63}$/.test(location.hash) ? location.hash.slice(1) : "";
  feed?.close();
  feed = new Feed(name, drawSoon);
  document.title = name ? `${name} · fleetcap` : "fleetcap";
  patch(byId("crumb"), [name && ` / ${name}`]);
  draw();
}

addEventListener("hashchange", () => {
  open();
  byId("view").focus({ preventScroll: true });
  scrollTo(0, 0);
});
addEventListener("resize", drawSoon);
document.addEventListener("visibilitychange", () => feed?.tend());
setInterval(() => {
  feed?.tend();
  drawSoon();
}, REDRAW_MS);
open();
