// Builds elements and formats numbers. Text enters the page only as text nodes, never as markup.
"use strict";

/** Makes an element from "tag.class.class", an optional object of attributes, and children. */
function el(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value != null) element.setAttribute(name, value);
  }
  return fill(element, ...rest);
}

/** Replaces an element's children. Nested arrays are flattened, and null and false are left out. */
function fill(element, ...children) {
  const shown = children.flat(Infinity).filter((child) => child != null && child !== false);
  element.replaceChildren(...shown);
  return element;
}

function labelled(text, ...controls) {
  return el("label", el("span", text), controls);
}

/** Makes a drop-down list of [value, text] pairs, or of an object's keys. */
function dropDown(name, options, onchange) {
  const pairs = Array.isArray(options) ? options : Object.keys(options).map((key) => [key, key]);
  const items = pairs.map(([value, text]) => el("option", { value }, text));
  return el("select", { "aria-label": name, onchange }, items);
}

function numberBox(name, placeholder, events) {
  return el("input", { type: "number", step: "any", "aria-label": name, placeholder, ...events });
}

/** Returns the number in a box, or `otherwise` if the box is empty. */
function numberIn(box, otherwise) {
  return Number.isNaN(box.valueAsNumber) ? otherwise : box.valueAsNumber;
}

function button(text, onclick, attributes = {}) {
  return el("button", { type: "button", onclick, ...attributes }, text);
}

function swatch(colour) {
  return el("span.swatch", { style: { background: colour } });
}

/** Makes a table that scrolls sideways by itself if the screen is too narrow for it. */
function table(headings, rows) {
  const head = el(
    "thead",
    el(
      "tr",
      headings.map((heading) => el("th", heading)),
    ),
  );
  const body = el(
    "tbody",
    rows.map((cells) =>
      el(
        "tr",
        cells.map((cell) => el("td", cell)),
      ),
    ),
  );
  return el(".scrolls", { tabindex: 0 }, el("table", head, body));
}

/** Makes a disclosure whose content is built when it is first opened. */
function disclosure(summary, build, isOpen = false) {
  const details = el("details", el("summary", summary));
  const complete = () => details.childElementCount === 1 && details.append(build());
  details.addEventListener("toggle", complete);
  if (isOpen) complete();
  details.open = isOpen;
  return details;
}

/** Shows the items a page at a time, since building thousands of them would stall the browser. */
function paged(items, pageSize, noun, build) {
  const list = el(".paged");
  let shown = 0;
  const more = button("", showPage, { class: "more" });
  function showPage() {
    more.before(...items.slice(shown, (shown += pageSize)).map(build));
    more.textContent = `Show more (${count(items.length - shown, noun)} left)`;
    if (shown >= items.length) more.remove();
  }
  list.append(more);
  showPage();
  return list;
}

function formatNumber(value, digits = 4) {
  if (value == null) return "not finite";
  if (Number.isSafeInteger(value)) return value.toLocaleString("en-US");
  const rounded = Number(value.toPrecision(digits));
  const isExtreme = Math.abs(rounded) < 1e-3 || Math.abs(rounded) >= 1e7;
  return isExtreme ? rounded.toExponential() : String(rounded);
}

function formatSigned(value) {
  return (value > 0 ? "+" : "") + formatNumber(value, 3);
}

function formatSeconds(seconds) {
  if (seconds < 120) return `${formatNumber(seconds, 3)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function count(number, noun) {
  return `${formatNumber(number)} ${noun}${number === 1 ? "" : "s"}`;
}
