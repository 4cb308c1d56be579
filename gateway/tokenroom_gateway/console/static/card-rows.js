// Shows, for the models page, what each card of each box holds: pins and library models alike.

import { el } from "./dom.js";
import { dotted } from "./format.js";
import { pill, progress } from "./progress.js";
import { hostedTag, isSleeping, yieldRemark } from "./rest.js";

function kindOf(card) {
  if (card.givesWay) return card.fromLibrary ? "library" : "starter";
  if (isSleeping(card)) return null; // only its box could tell a pin from another program's model
  return card.source ? "pinned" : "attached";
}

function cardRow(box, gpu, cards) {
  const held = cards.filter((card) => card.model);
  const holding = (card) => el("li", { "data-key": card.model }, el("div.name.grow", el("span", card.model), kindOf(card) && el("span.tag", kindOf(card)), hostedTag(card)), pill(card.state));
  const remark = (box.state === "draining" && "drained") || (box.wakeFault && "did not wake");
  return el(
    "li.place",
    { "data-key": `${box.node} ${gpu}` },
    el("p", el("strong", box.node), el("span.muted", ` ${dotted(`card ${gpu}`, cards[0].gpuName, remark)}`)),
    held.length ? el("ul", held.map(holding)) : el("p.muted", cards[0].state === "empty" ? "Empty" : `Empty, and ${cards[0].state}`),
    cards[0].yielded && el("p.facts", yieldRemark(cards[0])),
  );
}

/** A pin's load. The library's own transfers are in its rows. */
function loadRow(box, operation) {
  const words = dotted(`Pinning ${operation.model} on ${box.node}`, operation.task);
  return el("li.operation", { "data-key": operation.nonce }, progress(words, operation));
}

const boxRow = (node, state) => el("li", { "data-key": node }, el("strong.grow", node), pill(state));

export function cardRows({ boxes, lost }) {
  const rows = boxes.flatMap((box) => [
    ...[...Map.groupBy(box.cards, (card) => card.gpu)]
      .sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }))
      .map(([gpu, cards]) => cardRow(box, gpu, cards)),
    ...(!box.cards.length && box.state !== "online" ? [boxRow(box.node, box.state)] : []),
    ...box.operations.filter(({ model, outcome }) => model && !outcome).map((operation) => loadRow(box, operation)),
  ]);
  rows.push(...lost.map((node) => boxRow(node, "offline")));
  return rows.length ? rows : el("li.muted", "No box reports a card.");
}
