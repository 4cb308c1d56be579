// Words the boxes and cards that rest, and those whose requests leave the house.

import { el } from "./dom.js";
import { counted } from "./format.js";

export const isSleeping = ({ state }) => state === "asleep" || state === "waking";
export const isGivenBack = ({ state }) => state === "paused" || state === "yielded";

const sentence = (reason) => reason.replace(/\.?$/, ".");

export const hostedTag = ({ hosted }) => hosted && el("span.tag.hosted", `leaves the house: ${hosted}`);
export const yieldRemark = ({ yielded }) => yielded && `Left to another program: ${sentence(yielded)}`;
export const awakeRemark = ({ staysAwake }) => staysAwake && `It stays awake: ${sentence(staysAwake)}`;

/** `neighbours` is null if no bridge knows of the box. */
export function sleepRemark({ state, neighbours, wakeFault }) {
  if (state === "waking") return "A neighbour is waking it. Requests for its models wait.";
  if (wakeFault) return null;
  if (neighbours === null) return "It was asleep, and no bridge knows of it now. If that lasts, switch it on.";
  if (!neighbours) return "It sleeps, and no neighbour that could wake it is online. Switch it on to use it.";
  return `It sleeps until a request needs it. ${counted(neighbours, "neighbour")} can wake it.`;
}

/** A sentence for each way in which some of these boxes or their cards rest. */
export function restSentences(boxes) {
  const count = (state) => boxes.filter((box) => box.state === state).length;
  const yielded = boxes.flatMap((box) => [...new Set(box.cards.filter((card) => card.state === "yielded").map((card) => card.gpu))]);
  return [
    ...["paused", "asleep", "waking"].filter(count).map((state) => `${counted(count(state), "box is", "boxes are")} ${state}.`),
    yielded.length > 0 && `${counted(yielded.length, "card is", "cards are")} left to another program.`,
  ];
}
