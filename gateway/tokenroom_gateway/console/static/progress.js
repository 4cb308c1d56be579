// Shows states, and work that is under way, alike on the dashboard and the models page.

import { el } from "./dom.js";
import { dotted, size } from "./format.js";

const MOODS = new Map([
  ...["ready", "online", "loaded"].map((state) => [state, "good"]),
  ...["failed", "offline"].map((state) => [state, "bad"]),
  ...["loading", "fetching", "waking"].map((state) => [state, "accent"]),
  ...["empty", "unloaded", "paused", "yielded", "asleep"].map((state) => [state, "plain"]),
]);

export const moodOf = (state) => MOODS.get(state) ?? "warn";
export const pill = (state) => el(`span.pill.${moodOf(state)}`, state);

/** The parts of an `.operation`. Without a total, its bar only shows that something goes on. */
export function progress(words, { done, total, bytesPerS }, ...buttons) {
  const speed = bytesPerS > 0 && `${(bytesPerS / 1e6).toFixed(1)} MB/s`;
  return [
    el("span.grow", words),
    total > 0 && el("span.muted", dotted(`${size(done)} of ${size(total)}`, `${Math.floor((100 * done) / total)}%`, speed)),
    buttons,
    el("progress", { value: total ? done / total : null, "aria-label": words }),
  ];
}

export function transferView(tag, transfer, subject) {
  const words = transfer.origin ? `${subject} from ${transfer.origin}` : subject;
  return el(`${tag}.operation`, { "data-key": `transfer ${transfer.node} ${transfer.source}` }, progress(words, transfer));
}
