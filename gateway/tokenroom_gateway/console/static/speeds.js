// Puts the cards' speed samples, which each box takes at its own interval, on one time axis.

import { sum } from "./format.js";

const SPANS_S = [60, 120, 300];
const STEPS = 60;
const LEAST_AVERAGED_S = 3;

/** A box's models, with those that it had earlier. */
export const chartedCards = (box) => [...box.cards.filter((card) => card.model), ...box.pastCards];

/** The shortest span that holds all the history. */
export function spanOf(boxes) {
  const lengths = boxes.flatMap((box) => chartedCards(box).map((card) => card.tokensPerS.length * box.sampleS));
  return SPANS_S.find((span) => lengths.every((length) => length <= span)) ?? SPANS_S.at(-1);
}

/** Tokens per second from `spanS` ago until now. */
export function speedsOf(box, card, spanS) {
  const samples = card.tokensPerS;
  const width = Math.ceil(Math.max(spanS / STEPS, LEAST_AVERAGED_S) / box.sampleS);
  return Array.from({ length: STEPS + 1 }, (_, step) => {
    const end = samples.length - Math.round(((STEPS - step) * spanS) / STEPS / box.sampleS);
    return end > 0 ? sum(samples.slice(Math.max(end - width, 0), end)) / width : 0;
  });
}
