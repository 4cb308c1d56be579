// Shows short messages in a corner. One about a failure stays until it is dismissed.

import { byId, el, onAction, prose } from "./dom.js";

const SHOWN_MS = 5000;
const MAX_TOASTS = 4;

export function toast(message, mood = "good") {
  const dismiss = el("button.icon", { "data-action": "dismiss", "aria-label": "Dismiss" }, "×");
  const note = el("div.toast", el(`span.dot.${mood}`), el("p", prose(message)), dismiss);
  const corner = byId("toasts");
  corner.append(note);
  if (corner.children.length > MAX_TOASTS) corner.firstChild.remove();
  if (mood === "good") setTimeout(() => note.remove(), SHOWN_MS);
}

export const dismissToasts = () => byId("toasts").replaceChildren();

onAction("dismiss", (button) => button.parentElement.remove());
