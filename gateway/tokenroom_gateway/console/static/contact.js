// Says when a page has lost contact with the gateway, and how old its figures then are.

import { byId, heading, show } from "./dom.js";
import { ago } from "./format.js";

const LATE_MS = 5000;

let shownAt = Date.now();
let isLost = false;

function showAge() {
  const age = Date.now() - shownAt;
  if (shownAt === null || document.hidden || !(isLost || age >= LATE_MS)) return;
  show(byId("age"), `Last updated ${ago(Math.max(age, 1000))}.`);
  // A heading that names a fault stays: without a bridge, every answer is this slow.
  if (isLost || byId("state").querySelector(".bad")) return;
  show(byId("state"), heading("warn", "Waiting for the gateway", "It is slow to answer, so what you see may be out of date."));
  byId("main").classList.add("stale");
}

/** Call it whenever the page shows fresh figures. Without figures, nothing grows old. */
export function inContact({ hasFigures = true } = {}) {
  [shownAt, isLost] = [hasFigures ? Date.now() : null, false];
  show(byId("age"));
  byId("main").classList.remove("stale");
}

export function outOfContact(error) {
  isLost = true;
  show(byId("state"), heading("bad", "Out of contact", error.message));
  byId("main").classList.add("stale");
  showAge();
}

setInterval(showAge, 1000);
