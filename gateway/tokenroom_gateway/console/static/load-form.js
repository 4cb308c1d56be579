// Runs the form that loads a model and pins it to a card.

import { confirmed, onSubmit, open } from "./dialogs.js";
import { byId, el, show } from "./dom.js";
import { dotted } from "./format.js";
import { give } from "./orders.js";

const dialog = byId("load-dialog");
const form = dialog.querySelector("form");
let target = null;

/** Returns the models on one of the box's own cards, which a new model would replace. */
function modelsOn(box, gpu) {
  return box.cards.filter((card) => card.model && card.devices.some((device) => device.id === gpu));
}

function choices(box) {
  const single = box.places.map(({ gpu, gpuName }) => {
    const held = box.cards.filter((card) => card.model && card.gpu.split(",").includes(gpu));
    return [gpu, dotted(gpu, gpuName, held.length ? `holds ${held.map((card) => card.model).join(", ")}` : "empty")];
  });
  const numbered = box.places.map(({ gpu }) => gpu).filter((gpu) => /^\d+$/.test(gpu));
  const groups = new Set([...box.cards.map((card) => card.gpu), numbered.join(",")].filter((gpu) => gpu.includes(",")));
  return [...single, ...[...groups].map((gpu) => [gpu, dotted(gpu, "split over these cards")])];
}

/** Opens the form. What was typed stays, so that a failed load can be corrected. */
export function openLoadForm(box, { gpu, model, source }) {
  target = box;
  const fields = form.elements;
  if (source) {
    form.reset();
    fields.model.value = model;
    fields.source.value = source;
  }
  show(byId("load-title"), `Load a model on ${box.node}`);
  fields.gpu.replaceChildren(...choices(box).map(([value, label]) => el("option", { value }, label)));
  const chosen = gpu ?? box.cards.find((card) => !card.model)?.gpu;
  if (chosen) fields.gpu.value = chosen;
  open(dialog);
}

function numbers(field) {
  const pairs = field.value.replace(/\s*=\s*/g, "=").split(/[\s,]+/).filter(Boolean);
  const entries = pairs.map((pair) => {
    const [, name, value] = pair.match(/^([\w-]+)=(.+)$/) ?? [];
    if (!Number.isFinite(Number(value))) throw new Error("Sampling should look like `temperature=0.6, top_k=20`.");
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
  const optional = given({ gpu: fields.gpu.value, draft: text("draft"), options, ...sizes });
  return { node: target.node, action: "load", model: text("model"), source: text("source"), ...optional };
}

onSubmit(dialog, async (fields) => {
  const order = orderOf(fields);
  const ousted = (order.gpu ?? "").split(",").flatMap((gpu) => modelsOn(target, gpu));
  const other = ousted.find((card) => card.model !== order.model);
  const consequence = `Card ${order.gpu} of ${order.node} finishes its requests, and then serves ${order.model} instead.`;
  if (other && !(await confirmed(`Replace ${other.model}?`, consequence, "Replace"))) {
    throw new Error("Nothing was changed. Choose another card, or cancel.");
  }
  await give(order);
});
