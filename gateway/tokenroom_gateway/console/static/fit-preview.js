// Shows on which cards a model would fit, by each box's own estimate.

import { el, prose } from "./dom.js";
import { counted, dotted, size, whole } from "./format.js";

const VERDICTS = new Map([[true, ["good", "fits"]], [false, ["bad", "does not fit"]], [undefined, ["plain", "unknown"]]]);

function pinsOn(boxes, node, gpu) {
  const cards = boxes.find((box) => box.node === node)?.cards ?? [];
  return cards.filter((card) => card.model && !card.givesWay && card.gpu.split(",").includes(gpu)).map((card) => card.model);
}

function cardRow(node, card, pins) {
  const [mood, verdict] = VERDICTS.get(card.fits);
  const figures = dotted(
    card.neededBytes > 0 && `Needs ${size(card.neededBytes)}${card.freeBytes === undefined ? "" : ` of ${size(card.freeBytes)}`}`,
    card.ctx > 0 && `${whole(card.ctx)} context`,
    card.largestCtx > 0 && card.largestCtx !== card.ctx && `at most ${whole(card.largestCtx)}`,
  );
  return el(
    "li",
    el("div.grow", el("strong", node), el("span.muted", ` ${dotted(`card ${card.gpu}`, card.gpuName)}`)),
    pins.length ? el("span.pill.warn", "has a pin") : el(`span.pill.${mood}`, verdict),
    !card.reason && figures && el("p", figures),
    pins.length > 0 && el("p", `The library does not use this card while ${pins.join(", ")} is pinned there.`),
    card.reason && el("p", prose(card.reason)),
  );
}

/** `answers` are the boxes' replies to `fit`, and `boxes` say which cards have a pin. */
export function fitPreview(answers, boxes) {
  const cards = answers.flatMap(({ node, cards }) => cards.map((card) => ({ node, card, pins: pinsOn(boxes, node, card.gpu) })));
  const usable = cards.filter(({ card, pins }) => card.fits && !pins.length).length;
  const silent = answers.filter(({ error }) => error);
  const couldNotSay = ({ node, error }) => el("li", el("strong.grow", node), el("span.pill.plain", "unknown"), el("p", prose(error)));
  return [
    el("h3", cards.length ? `The library could load it on ${usable} of ${counted(cards.length, "card")}` : "No box could check it"),
    el("ul.rows", cards.map(({ node, card, pins }) => cardRow(node, card, pins)), silent.map(couldNotSay)),
    cards.length > 0 && silent.length > 0 && el("small", "A box that only lacks the file gets it from another when it is needed."),
  ];
}
