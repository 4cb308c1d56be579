// Runs the form that loads a model and pins it to a card.

import { ask } from "./api.js";
import { confirmed, onSubmit, open } from "./dialogs.js";
import { byId, el, onAction, show } from "./dom.js";
import { dotted, listed } from "./format.js";
import { atItsField, check, fillAfresh, given, sourceAndOptions } from "./model-form.js";
import { give } from "./orders.js";

const dialog = byId("load-dialog");
const form = dialog.querySelector("form");

let boxes = [];
let node = null;
/** The latest load that this page sent, as {nonce, values}. */
let lastLoad = null;

const boxIn = (list) => list.find((box) => box.node === node);
const cardsOn = (box, gpu) => box.cards.filter((card) => card.model && card.gpu.split(",").includes(gpu));
const namesOf = (cards) => [...new Set(cards.map((card) => card.model))];

export const canRetry = (nonce) => lastLoad?.nonce === nonce;

/** Returns the cards that an order would end. The library's models always give way to it. */
function replacedBy({ gpu, model, source, beside }, box) {
  const isAttached = box.places.some((place) => place.gpu === gpu && place.attached);
  const there = gpu ? gpu.split(",").flatMap((one) => cardsOn(box, one)) : box.cards.filter((card) => card.model);
  if (isAttached) return there.filter((card) => card.source && (card.model === model || card.source === source));
  const pins = there.filter((card) => !card.fromLibrary);
  const isShared = pins.some((card) => pins.some((other) => other.gpu === card.gpu && other.model !== card.model));
  if (isShared && !beside && !pins.some((card) => card.model === model)) {
    throw new Error(`${listed(namesOf(pins))} share this card. Tick “Share the card” to join them, or unload them first.`);
  }
  return there.filter((card) => card.fromLibrary || card.model === model || !(beside || isShared));
}

function choices(box) {
  const single = box.places.map(({ gpu, gpuName }) => {
    const held = cardsOn(box, gpu).map((card) => card.model);
    return [gpu, dotted(gpu, gpuName, held.length ? `holds ${held.join(", ")}` : "empty")];
  });
  const numbered = box.places.map(({ gpu }) => gpu).filter((gpu) => /^\d+$/.test(gpu));
  const groups = new Set([...box.cards.map((card) => card.gpu), numbered.join(",")].filter((gpu) => gpu.includes(",")));
  return [...single, ...[...groups].map((gpu) => [gpu, dotted(gpu, "split over these cards")])];
}

const cardOptions = (box) => choices(box).map(([value, label]) => el("option", { value, "data-key": value }, label));

/** Takes the latest boxes, so that an open form says what each card holds now. */
export function updateLoadForm(latest) {
  boxes = latest;
  if (dialog.open && boxIn(boxes)?.takesOrders) show(form.elements.gpu, cardOptions(boxIn(boxes)));
}

function openForm(target, values) {
  node = target;
  const box = boxIn(boxes);
  form.elements.gpu.replaceChildren(...cardOptions(box));
  values.gpu ??= box.cards.find((card) => !card.model)?.gpu;
  fillAfresh(form, values);
  show(byId("load-title"), `Load a model on ${node}`);
  open(dialog);
}

function orderOf(fields) {
  check(fields);
  const place = given({ gpu: fields.gpu.value, beside: fields.beside.checked });
  return { node, action: "load", model: fields.model.value.trim(), ...place, ...sourceAndOptions(fields) };
}

/** Asks about what the card holds now, and again if that changes while the question is open. */
async function confirmReplacing(order) {
  const agreed = new Set();
  for (;;) {
    const box = boxIn((await ask("/console/state")).boxes);
    const replaced = box ? replacedBy(order, box) : [];
    const names = namesOf(replaced);
    if (names.every((name) => agreed.has(name))) return;
    const card = order.gpu ? `Card ${order.gpu} of ${node}` : node;
    const consequence =
      `${card} finishes its requests, and then serves ${order.source} as ${order.model}, with this form's settings.` +
      (replaced.some((one) => one.fromLibrary) ? " The library keeps its models, but does not use a card that has a pin." : "");
    if (!(await confirmed(`Replace ${listed(names)}?`, consequence, "Replace"))) {
      throw new Error("Nothing was changed. Choose another card, or cancel.");
    }
    names.forEach((name) => agreed.add(name));
  }
}

onSubmit(dialog, async (fields) => {
  try {
    const [order, values] = [orderOf(fields), Object.fromEntries(new FormData(form))];
    await confirmReplacing(order);
    if (dialog.open) lastLoad = { nonce: await give(order), values }; // unless it was cancelled meanwhile
  } catch (error) {
    throw atItsField(form, error);
  }
});

onAction("load", ({ dataset: { node, model, source, gpu } }) => openForm(node, { model, source, gpu }));
onAction("retry-load", ({ dataset }) => openForm(dataset.node, { ...lastLoad.values }));
