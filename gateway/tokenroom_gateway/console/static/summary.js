// Shows the top of the dashboard: the cluster's state in a sentence, four figures and a chart.

import { colour, stackedAreas, totals } from "./charts.js";
import { el, heading } from "./dom.js";
import { compact, counted, listed, sum, whole } from "./format.js";
import { isGivenBack, isSleeping, restSentences } from "./rest.js";
import { askOnlyHeading } from "./room-page.js";
import { chartedCards, spanOf, speedsOf } from "./speeds.js";

const isServing = (card) => card.state === "ready" || card.state === "degraded";
const loadedCards = (boxes) => boxes.flatMap((box) => box.cards).filter((card) => card.model);
const AILING = ["failed", "degraded", "cooling", "restarting"];
const namesOf = (cards) => [...new Set(cards.map((card) => card.model))].sort();
/** Models that share a card count as one. */
const countCards = (boxes, test) => sum(boxes.map((box) => new Set(box.cards.filter((card) => card.model && test(card)).map((card) => card.gpu)).size));

/** The models that have a colour. One that was unloaded keeps it while the chart shows its past. */
export const modelsOf = (boxes) => namesOf(boxes.flatMap(chartedCards));

export function verdict({ fault, linked, refusal, boxes, library }) {
  if (fault) return heading("bad", linked ? "The cluster has no bridge" : "The room is out of reach", fault);
  if (refusal) return askOnlyHeading("the boxes", refusal);
  if (!boxes.length) return heading("warn", "Waiting for a box", "The bridge is up, and no box has joined.");
  const cards = loadedCards(boxes);
  const serving = cards.filter(isServing);
  const served = namesOf(serving);
  // The library's models come and go. One is only missed if it can be loaded nowhere.
  const onDemand = library.filter(({ state }) => state !== "loaded" && state !== "unavailable").map(({ model }) => model);
  const expected = [...cards.filter((card) => card.state !== "unloading"), ...library.filter(({ state }) => state === "unavailable")];
  const stuck = boxes.filter((box) => isSleeping(box) && box.wakeFault);
  const wakeable = namesOf(loadedCards(boxes.filter((box) => isSleeping(box) && box.neighbours > 0 && !box.wakeFault)));
  const unserved = namesOf(expected).filter((name) => ![served, onDemand, wakeable].some((names) => names.includes(name)));
  const canAnswer = serving.length > 0 || onDemand.length > 0 || wakeable.length > 0;
  const givenBack = namesOf(cards.filter(isGivenBack));
  const hosted = namesOf(cards.filter((card) => card.hosted));
  const [lost, drained] = ["offline", "draining"].map((state) => boxes.filter((box) => box.state === state).length);
  const ailing = boxes.flatMap((box) => box.cards).filter((card) => AILING.includes(card.state) || (!card.model && card.fault));
  const words = [
    unserved.length > 0 && `No card serves ${listed(unserved)}.`,
    library.some(({ state }) => state === "unavailable") && "The models page says why.",
    serving.length > 0 && `Serving ${counted(served.length, "model")} on ${counted(countCards(boxes, isServing), "card")}.`,
    onDemand.length > 0 && `${counted(onDemand.length, "model loads", "models load")} on demand.`,
    ...restSentences(boxes),
    hosted.length > 0 && `Requests for ${listed(hosted)} may leave the house.`,
  ];
  const saying = (mood, title) => heading(mood, title, words.filter(Boolean).join(" ") || "No card is ready.");
  if (lost) return saying(unserved.length || !canAnswer ? "bad" : "warn", `${counted(lost, "box is", "boxes are")} offline`);
  if (stuck.length) return saying(unserved.length ? "bad" : "warn", `${counted(stuck.length, "box", "boxes")} did not wake`);
  if (ailing.length) return saying("warn", `${counted(ailing.length, "card needs", "cards need")} attention`);
  if (drained) return saying("warn", `${counted(drained, "box is", "boxes are")} drained`);
  if (unserved.length && unserved.every((name) => givenBack.includes(name))) return saying("plain", `${counted(unserved.length, "model is", "models are")} resting`);
  if (unserved.length) return saying("warn", `${counted(unserved.length, "model is", "models are")} not ready`);
  if (canAnswer && boxes.every(isSleeping)) return saying("good", boxes.some((box) => box.state === "waking") ? "The cluster is waking" : "The cluster is asleep");
  return canAnswer ? saying("good", "The cluster is healthy") : saying("warn", "Nothing to serve");
}

function figure(label, value, remark) {
  return el("div.figure", el("dt", label), el("dd", el("strong", value), el("span", remark)));
}

function figures({ boxes, overview }) {
  const cards = loadedCards(boxes);
  const { ok = 0, cancelled, ...failures } = overview?.outcomes ?? {};
  const waiting = sum(Object.values(overview?.waiting ?? {}));
  const online = boxes.filter((box) => box.state !== "offline" && !isSleeping(box)).length;
  const asleep = boxes.filter(isSleeping).length;
  const ifKnown = (text) => (overview ? text : "");
  return el(
    "dl.figures",
    figure("Cards ready", `${countCards(boxes, isServing)} / ${countCards(boxes, () => true)}`, asleep ? `${online} online, ${asleep} asleep` : `${counted(online, "box", "boxes")} online`),
    figure("Running", whole(sum(cards.map((card) => card.running))), ifKnown(`${whole(waiting)} waiting`)),
    figure("Answered", ifKnown(compact(ok)) || "–", ifKnown(`${compact(sum(Object.values(failures)))} failed`)),
    figure("Failovers", ifKnown(compact(overview?.failovers ?? 0)) || "–", ifKnown("moved to another card")),
  );
}

function throughput(boxes) {
  const spanS = spanOf(boxes);
  const layers = modelsOf(boxes).map((model, index) => {
    const own = boxes.flatMap((box) =>
      chartedCards(box).filter((card) => card.model === model).map((card) => ({ values: speedsOf(box, card, spanS) })),
    );
    return { model, values: totals(own), tint: colour(index) };
  });
  const drawn = layers.filter(({ values }) => values.some(Boolean));
  if (!drawn.length) drawn.push({ values: [0, 0], tint: colour(0) });
  const now = whole(totals(drawn).at(-1));
  const legend = layers.map(({ model, tint }) => el(`li.${tint}`, el("span.dot"), el("span.clipped", model)));
  const times = [spanS, spanS / 2].map((s) => (s < 60 ? `${s} s ago` : `${s / 60} min ago`));
  return el(
    "div.throughput",
    el("header", el("p", el("strong", now), " tokens/s"), el("ul.legend", legend)),
    stackedAreas(`Tokens per second by model, now ${now}`, drawn, [...times, "now"]),
  );
}

export const summary = (state) => [throughput(state.boxes), figures(state)];
