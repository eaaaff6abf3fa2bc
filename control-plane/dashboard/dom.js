// Builds elements from descriptions. Text only ever becomes a text node or an attribute's value, never markup.

const SVG_TAGS = ["svg", "g", "path", "line", "text", "title"];

/** @typedef {{ tag: string, attributes: Record<string, string | number>, children: Child[] }} Description */
/** @typedef {Description | string | number | undefined | false} Child */

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes `grow` sets a flex item's share.
 * @param {...Child} children
 * @returns {Description}
 */
export function h(tag, attributes, ...children) {
  return { tag, attributes, children };
}

/**
 * Changes only what differs, so that focus, selection and scrolling outlast a redraw.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function patch(parent, children) {
  const wanted = children.filter((child) => child !== undefined && child !== false);
  wanted.forEach((child, index) => {
    const old = parent.childNodes[index];
    const node = typeof child === "object" ? elementFor(child, old) : textFor(String(child), old);
    if (!old) parent.append(node);
    else if (node !== old) old.replaceWith(node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
}

/**
 * @param {string} text
 * @param {ChildNode | undefined} old
 */
function textFor(text, old) {
  return old instanceof Text && old.data === text ? old : new Text(text);
}

/**
 * @param {Description} description
 * @param {ChildNode | undefined} old
 */
function elementFor({ tag, attributes: { grow, ...attributes }, children }, old) {
  const make = () =>
    SVG_TAGS.includes(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  const element = old instanceof Element && old.localName === tag ? old : make();
  for (const name of element.getAttributeNames()) {
    if (!(name in attributes) && name !== "style") element.removeAttribute(name);
  }
  for (const [name, value] of Object.entries(attributes)) {
    if (element.getAttribute(name) !== String(value)) element.setAttribute(name, String(value));
  }
  if (element instanceof HTMLElement) element.style.flexGrow = String(grow ?? "");
  patch(element, children);
  return element;
}

/**
 * @param {string} id
 * @param {string[]} headings One that starts with # is over numbers, and one with ~ over sentences. A phone
 * leaves out those that end with ?.
 * @param {Child[][]} rows
 */
export function table(id, headings, rows) {
  const kinds = headings
    .map((heading) => ({ "#": "number", "~": "prose" })[heading.charAt(0)] ?? "")
    .map((kind, index) => (headings[index]?.endsWith("?") ? `${kind} optional` : kind));
  /** @type {(tag: string, cells: Child[]) => Description} */
  const row = (tag, cells) => h("tr", {}, ...cells.map((cell, index) => h(tag, { class: kinds[index] ?? "" }, cell)));
  const head = h(
    "thead",
    {},
    row(
      "th",
      headings.map((heading) => heading.replace(/^[#~]|\?$/g, "")),
    ),
  );
  return h(
    "div",
    { class: "scroller" },
    h("table", { id }, head, h("tbody", {}, ...rows.map((cells) => row("td", cells)))),
  );
}

/** @param {string} text Somebody else's. */
export function name(text) {
  return h("span", { class: "name", title: text }, text);
}

/**
 * @param {PermitStates} states
 * @returns {[kind: string, count: number, words: string][]}
 */
export function permitParts(states) {
  const reclaimed = states.reclaimedIn ? `, reclaimed within ${seconds(states.reclaimedIn)}` : "";
  return [
    ["in-use", states.inUse, "in use"],
    ["idle", states.idle, "idle in a pod"],
    ["recalling", states.recalling, "in use and being recalled"],
    ["silent", states.silent, `held for a silent pod${reclaimed}`],
    ["free", states.free, "free"],
  ];
}

/**
 * @param {PermitStates} states
 * @param {string} size
 */
export function permitBar(states, size) {
  const parts = permitParts(states).filter(([, count]) => count > 0);
  const label = parts.map(([, count, words]) => `${count} ${words}`).join(", ");
  const spans = parts.map(([kind, count]) => h("span", { class: kind, grow: count }));
  return h("div", { class: `bar ${size}`, role: "img", "aria-label": label, title: label }, ...spans);
}

/** @param {string} duration As protobuf's JSON writes it. */
export function seconds(duration) {
  return `${Math.ceil(Number.parseFloat(duration))} s`;
}
