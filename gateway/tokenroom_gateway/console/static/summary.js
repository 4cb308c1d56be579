// Shows the top of the dashboard: the cluster's state in a sentence, four figures and a chart.

import { colour, stackedAreas, totals } from "./charts.js";
import { el, heading } from "./dom.js";
import { compact, counted, sum, whole } from "./format.js";
import { spanOf, speedsOf } from "./speeds.js";

const isServing = (card) => card.state === "ready" || card.state === "degraded";
const loadedCards = (boxes) => boxes.flatMap((box) => box.cards).filter((card) => card.model);

export const modelsOf = (boxes) => [...new Set(loadedCards(boxes).map((card) => card.model))].sort();

export function verdict({ fault, linked, boxes }) {
  if (fault) return heading("bad", linked ? "The cluster has no bridge" : "The room is out of reach", fault);
  if (!boxes.length) return heading("warn", "Waiting for a box", "The bridge is up, and no box has joined.");
  const [cards, lost] = [loadedCards(boxes), boxes.filter((box) => box.state === "offline").length];
  const serving = cards.filter(isServing);
  const ailing = cards.filter((card) => ["failed", "degraded", "cooling", "restarting"].includes(card.state));
  const models = counted(new Set(serving.map((card) => card.model)).size, "model");
  const words = serving.length ? `Serving ${models} on ${counted(serving.length, "card")}.` : "No card is ready.";
  if (lost) return heading(serving.length ? "warn" : "bad", `${counted(lost, "box is", "boxes are")} offline`, words);
  if (ailing.length) return heading("warn", `${counted(ailing.length, "card needs", "cards need")} attention`, words);
  if (!serving.length) return heading("warn", "Nothing to serve", words);
  return heading("good", "The cluster is healthy", words);
}

function figure(label, value, remark) {
  return el("div.figure", el("dt", label), el("dd", el("strong", value), el("span", remark)));
}

function figures({ boxes, overview }) {
  const cards = loadedCards(boxes);
  const { ok = 0, cancelled, ...failures } = overview?.outcomes ?? {};
  const waiting = sum(Object.values(overview?.waiting ?? {}));
  const online = boxes.filter((box) => box.state !== "offline").length;
  const ifKnown = (text) => (overview ? text : "");
  return el(
    "dl.figures",
    figure("Cards ready", `${cards.filter(isServing).length} / ${cards.length}`, `${counted(online, "box", "boxes")} online`),
    figure("Running", whole(sum(cards.map((card) => card.running))), ifKnown(`${whole(waiting)} waiting`)),
    figure("Answered", ifKnown(compact(ok)) || "–", ifKnown(`${compact(sum(Object.values(failures)))} failed`)),
    figure("Failovers", ifKnown(compact(overview?.failovers ?? 0)) || "–", ifKnown("moved to another card")),
  );
}

function throughput(boxes) {
  const spanS = spanOf(boxes);
  const layers = modelsOf(boxes).map((model, index) => {
    const own = boxes.flatMap((box) =>
      box.cards.filter((card) => card.model === model).map((card) => ({ values: speedsOf(box, card, spanS) })),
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
