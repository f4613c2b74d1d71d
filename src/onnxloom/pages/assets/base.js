"use strict";
// The page's data, and what every page builds with. Users' text only ever becomes a text node.
// A handler that returns false cancels the event, so all of them are added with `on`.

const byId = (id) => document.getElementById(id);
const on = (target, type, handler, options) => target.addEventListener(type, handler, options);
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const hasModifier = (event) => event.ctrlKey || event.metaKey || event.altKey;
const data = JSON.parse(byId("data").textContent);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}
