// Shows each box, with its cards, its running commands and the unused models on its disk.

import { colour, sparkline } from "./charts.js";
import { el, empty, prose } from "./dom.js";
import { ago, counted, dotted, gigabytes, listed, NONE, sum, whole } from "./format.js";
import { canRetry } from "./load-form.js";
import { moodOf, pill, progress, transferView } from "./progress.js";
import { awakeRemark, hostedTag, isGivenBack, isSleeping, sleepRemark, yieldRemark } from "./rest.js";
import { spanOf, speedsOf } from "./speeds.js";
import { modelsOf } from "./summary.js";

const NEARLY_FULL = 0.95;

function button(action, label, name, box, { model, gpu, source, stopsLoad, fromLibrary } = {}) {
  const about = { "data-node": box.node, "data-model": model, "data-gpu": gpu, "data-source": source, "data-stops-load": stopsLoad, "data-from-library": fromLibrary };
  return el("button.small", { "data-action": action, "aria-label": name, ...about }, label);
}

function gauge(label, text, share) {
  const bar = { value: share || 0, role: "meter", "aria-label": label, "aria-valuetext": text };
  const isFull = /memory/i.test(label) && share > NEARLY_FULL;
  return el("div.gauge", el("span.muted", label), el("span", text), el(isFull ? "progress.warn" : "progress", bar));
}

/** Memory and load are the whole GPU's, so only the first of the cards that share it shows them. */
function gauges({ devices, running, slots, model }, { isShared, isFirst }) {
  const readings = (name) => devices.map((device) => device[name]).filter((value) => value !== undefined);
  const [used, total, loads] = [sum(readings("memoryUsed")), sum(readings("memoryTotal")), readings("loadPercent")];
  const load = sum(loads) / loads.length;
  return el(
    "div.gauges",
    isFirst && gauge(isShared ? "Shared memory" : "Memory", total ? `${gigabytes(used)} / ${whole(total / 1e9)} GB` : NONE, total && used / total),
    isFirst && gauge("Load", loads.length ? `${whole(load)}%` : NONE, load / 100),
    model && gauge("Requests", slots ? `${running} / ${slots}` : `${running}`, slots && running / slots),
  );
}

function facts(card) {
  const [device] = card.devices;
  return dotted(
    card.ctx && `${whole(card.ctx)} context`,
    card.writesPerS && `${whole(card.writesPerS)} tokens/s a request`,
    device?.temperatureC && `${whole(device.temperatureC)} °C`,
    device?.powerW && `${whole(device.powerW)} W`,
  );
}

function speed(box, card, tint, spanS) {
  const values = speedsOf(box, card, spanS);
  const now = card.tokensPerS.length && card.state !== "offline" ? whole(values.at(-1)) : NONE;
  return el("div.speed", sparkline("Tokens per second over time", values, tint), el("p", el("strong", now), " tokens/s"));
}

/** A box of an earlier release does not say, so its step has to tell. */
function isStoppable({ model, outcome, stoppable, task }) {
  return Boolean(model) && !outcome && (stoppable ?? (!task || task.startsWith("Downloading")));
}

function cardView(box, card, { commands, models, spanS }) {
  const { model, gpu } = card;
  const place = `card ${gpu} of ${box.node}`;
  const tint = colour(Math.max(models.indexOf(model), 0));
  // A model without a source is another program's, and only observed here.
  const stopsLoad = box.operations.some((load) => isStoppable(load) && load.model === model && (load.gpu ?? gpu) === gpu);
  const unload = card.source && button("unload", "Unload", `Unload ${model} from ${place}`, box, { ...card, stopsLoad });
  const sharers = box.cards.filter((other) => other.gpu === gpu && other.model);
  const others = sharers.filter((other) => other !== card).map((other) => other.model);
  const where = dotted(`Card ${gpu}`, card.gpuName, others.length > 0 && `shared with ${listed(others)}`);
  const name = el("h4", { title: card.source || null }, model, card.fromLibrary && el("span.tag", "library"), hostedTag(card));
  const isAway = card.state === "offline" || isSleeping(card);
  const action = model ? unload : !isGivenBack(card) && button("load", "Load", `Load a model on ${place}`, box, card);
  return el(
    `li.card.${tint}`,
    { "data-key": `${gpu} ${model ?? ""}` },
    el(
      "header",
      el("div.grow", model ? name : el("h4.muted", "No model"), el("p.muted", where)),
      pill(card.state),
      commands && action,
    ),
    card.yielded && el("p.facts", { "data-key": "yielded" }, yieldRemark(card)),
    model && !isSleeping(card) && speed(box, card, tint, spanS),
    !isAway && (model || card.devices.length > 0) && gauges(card, { isShared: others.length > 0, isFirst: !model || sharers[0] === card }),
    model && el("p.facts", { "data-key": "facts" }, dotted(card.quant, facts(card), card.options)),
    card.fault && el("p.problem", prose(card.fault)),
  );
}

function operationView(box, operation, commands) {
  const { nonce, model, gpu } = operation;
  const task = operation.task || "Starting";
  const stop = commands && isStoppable(operation) && button("stop", "Stop", `Stop loading ${model}`, box, { model, gpu });
  return el("li.operation", { "data-key": nonce }, progress(model && !task.includes(model) ? `${task} for ${model}` : task, operation, stop));
}

/** The library's transfers. One that a pin's load waits for is shown as that load's progress. */
function transferViews({ transfers, operations }) {
  const isShown = ({ total }) => operations.some((operation) => !operation.outcome && operation.total === total);
  return transfers.filter((transfer) => !isShown(transfer)).map((transfer) => transferView("li", transfer, `Fetching ${transfer.source}`));
}

function storedView(box, stored, commands) {
  return el(
    "li.stored",
    { "data-key": `${stored.model} ${stored.source}` },
    el("div.grow", el("span", stored.model), el("p.muted", dotted(stored.partial ? "Only partly on disk" : "On disk", stored.source))),
    commands && button("load", "Load", `Load ${stored.model} again`, box, stored),
    commands && stored.removable && button("remove", "Remove", `Remove the files of ${stored.model}`, box, stored),
  );
}

function lastFailure(box, commands) {
  const { nonce, outcome } = box.operations.at(-1) ?? {};
  if (!outcome || outcome.ok || outcome.errorCode === "cancelled") return null;
  return el(
    "li.last-failure",
    { "data-key": "failure" },
    el("p.problem", prose(`The last command failed: ${outcome.error}`)),
    commands && canRetry(nonce) && button("retry-load", "Edit and try again", null, box),
  );
}

function remark(box, linked) {
  if (!linked) return "Nothing is known of it while the room is out of reach.";
  if (box.state === "offline") return `Last seen ${ago(box.goneMs)}. Check that \`tokenroom box\` runs there, and reaches the relay.`;
  if (isSleeping(box)) return sleepRemark(box);
  if (box.state === "paused") return "Paused: its cards are its owner's until it is resumed. Its pins then load again.";
  if (box.state === "draining") return "Draining: it takes no new requests, and its models stay loaded.";
  return box.cards.length ? null : "This box reports no cards.";
}

function boxView(box, isOperator, shared) {
  const commands = isOperator && box.takesOrders;
  const words = remark(box, shared.linked);
  const isPaused = box.state === "paused";
  const drain = box.state === "draining" ? ["resume", "Resume"] : ["drain", "Drain"];
  const pause = isPaused ? ["unpause", "Resume"] : ["pause", "Pause"];
  const mayWake = isOperator && box.state === "asleep" && box.neighbours > 0;
  const mayLoad = commands && !isPaused;
  return el(
    "article.panel.box",
    { "data-key": box.node, "data-state": box.state, "aria-label": box.node, tabindex: -1 },
    el(
      "header",
      el("h3", el(`span.dot.${box.wakeFault ? "bad" : moodOf(box.state)}`), el("span", box.node)),
      el("span.muted.grow", box.state === "online" ? counted(new Set(box.cards.map((card) => card.gpu)).size, "card") : box.state),
      // Pause comes first, so that its button keeps the focus when it turns into Resume.
      commands && button(...pause, `${pause[1]} ${box.node}`, box),
      mayWake && button("wake", "Wake", `Wake ${box.node}`, box),
      mayLoad && button(...drain, `${drain[1]} ${box.node}`, box),
      mayLoad && button("load", "Load a model", `Load a model on ${box.node}`, box),
    ),
    el(
      "ul.rows",
      words && el("li.remark", { "data-key": "state" }, el("p", prose(words))),
      box.staysAwake && el("li.remark", { "data-key": "awake" }, el("p", prose(awakeRemark(box)))),
      box.wakeFault && el("li.last-failure", { "data-key": "wake" }, el("p.problem", prose(box.wakeFault))),
      box.operations.filter(({ outcome }) => !outcome).map((operation) => operationView(box, operation, commands)),
      transferViews(box),
      box.cards.map((card) => cardView(box, card, { commands, ...shared })),
      box.stored.map((stored) => storedView(box, stored, commands)),
      lastFailure(box, commands),
    ),
  );
}

export function boxViews({ boxes, fault, linked }, isOperator) {
  const shared = { linked, models: modelsOf(boxes), spanS: spanOf(boxes) };
  if (boxes.length) return boxes.map((box) => boxView(box, isOperator, shared));
  const advice = fault
    ? "Run `tokenroom doctor` on the gateway's machine to find out why."
    : "Run `tokenroom invite` on the relay's machine. On the machine with the GPU, paste its line into `tokenroom join`, and start `tokenroom box`.";
  return el("div.panel", empty(fault ? "No box answers" : "No box yet", advice));
}
