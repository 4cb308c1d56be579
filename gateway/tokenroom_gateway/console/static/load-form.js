// Runs the form that loads a model and pins it to a card.

import { ask, Refusal } from "./api.js";
import { confirmed, onSubmit, open } from "./dialogs.js";
import { byId, el, onAction, show } from "./dom.js";
import { dotted, listed } from "./format.js";
import { give } from "./orders.js";

const dialog = byId("load-dialog");
const form = dialog.querySelector("form");
const optional = form.querySelector("details");

let boxes = [];
let node = null;
/** The latest load that this page sent, as {nonce, values}. */
let lastLoad = null;

const boxIn = (list) => list.find((box) => box.node === node);
const cardsOn = (box, gpu) => box.cards.filter((card) => card.model && card.gpu.split(",").includes(gpu));

export const canRetry = (nonce) => lastLoad?.nonce === nonce;

/** Returns the names that an order would take off the card. An attached engine keeps its other models. */
function replacedBy({ gpu, model, source }, box) {
  const isAttached = box.places.some((place) => place.gpu === gpu && place.attached);
  const there = gpu ? gpu.split(",").flatMap((one) => cardsOn(box, one)) : box.cards.filter((card) => card.model);
  const replaced = there.filter((card) => !isAttached || (card.source && (card.model === model || card.source === source)));
  return [...new Set(replaced.map((card) => card.model))];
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

/** Opens a fresh form with these values. No optional setting is ever filled in out of sight. */
function openForm(target, values) {
  node = target;
  const box = boxIn(boxes);
  form.reset();
  form.elements.gpu.replaceChildren(...cardOptions(box));
  optional.open = false;
  values.gpu ??= box.cards.find((card) => !card.model)?.gpu;
  for (const [name, value] of Object.entries(values).filter(([, value]) => value)) {
    const field = form.elements[name];
    if (field.type === "checkbox") field.checked = true;
    else field.value = value;
    optional.open ||= optional.contains(field);
  }
  show(byId("load-title"), `Load a model on ${node}`);
  open(dialog);
}

function numbers(field) {
  const pairs = field.value.replace(/\s*=\s*/g, "=").split(/[\s,]+/).filter(Boolean);
  const entries = pairs.map((pair) => {
    const [, name, value] = pair.match(/^([\w-]+)=(.+)$/) ?? [];
    if (!Number.isFinite(Number(value))) throw new Refusal("should look like `temperature=0.6, top_k=20`.", "bad_request", field.name);
    return [name.replaceAll("-", "_"), Number(value)];
  });
  return entries.length > 0 && Object.fromEntries(entries);
}

function given(values) {
  const entries = Object.entries(values).filter(([, value]) => value);
  return entries.length > 0 && Object.fromEntries(entries);
}

function orderOf(fields) {
  const text = (name) => fields[name].value.trim();
  for (const field of fields) {
    if (field.required && !text(field.name)) throw new Refusal("is needed.", "bad_request", field.name);
    if (field.type === "number" && !field.validity.valid) throw new Refusal("should be a whole number above 0.", "bad_request", field.name);
  }
  const options = given({
    thinking: text("thinking"),
    pooling: text("pooling"),
    sampling: numbers(fields.sampling),
    thinking_sampling: numbers(fields.thinking_sampling),
    embedding: fields.embedding.checked,
    optional_tools: fields.optional_tools.checked,
    opens_thinking: fields.opens_thinking.checked,
  });
  const sizes = { ctx: Number(text("ctx")), slots: Number(text("slots")), allowSpill: fields.allowSpill.checked };
  const others = given({ gpu: fields.gpu.value, draft: text("draft"), options, ...sizes });
  return { node, action: "load", model: text("model"), source: text("source"), ...others };
}

/** Asks about what the card holds now, and again if that changes while the question is open. */
async function confirmReplacing(order) {
  const agreed = new Set();
  for (;;) {
    const box = boxIn((await ask("/console/state")).boxes);
    const names = box ? replacedBy(order, box) : [];
    if (names.every((name) => agreed.has(name))) return;
    const card = order.gpu ? `Card ${order.gpu} of ${node}` : node;
    const consequence = `${card} finishes its requests, and then serves ${order.source} as ${order.model}, with this form's settings.`;
    if (!(await confirmed(`Replace ${listed(names)}?`, consequence, "Replace"))) {
      throw new Error("Nothing was changed. Choose another card, or cancel.");
    }
    names.forEach((name) => agreed.add(name));
  }
}

/** Goes to the field that a refusal is about, and returns the refusal under that field's label. */
function atItsField(error) {
  const [name, setting] = (error.param ?? "").replace(/^options\./, "").split(".");
  const field = name && form.elements.namedItem(name);
  if (!field) return error;
  optional.open ||= optional.contains(field);
  field.focus();
  const label = field.closest("label").firstChild.data.trim();
  return new Error(`${label}${setting ? `: \`${setting}\`` : ""} ${error.message}`);
}

onSubmit(dialog, async (fields) => {
  try {
    const [order, values] = [orderOf(fields), Object.fromEntries(new FormData(form))];
    await confirmReplacing(order);
    if (dialog.open) lastLoad = { nonce: await give(order), values }; // unless it was cancelled meanwhile
  } catch (error) {
    throw atItsField(error);
  }
});

onAction("load", ({ dataset: { node, model, source, gpu } }) => openForm(node, { model, source, gpu }));
onAction("retry-load", ({ dataset }) => openForm(dataset.node, { ...lastLoad.values }));
