// Shows the library: each model with its state, where it is and why, and its transfers.

import { el, empty, prose } from "./dom.js";
import { counted, dotted, lasting, size, whole } from "./format.js";
import { policyForm } from "./policy-form.js";
import { pill, progress, transferView } from "./progress.js";
import { isSleeping } from "./rest.js";

const ADD_COMMAND = "tokenroom library add qwen3-8b hf:Qwen/Qwen3-8B-GGUF:Q4_K_M";

function policyInWords({ copies, idleS }) {
  if (copies) return `${counted(copies, "copy is", "copies are")} kept loaded.`;
  return idleS === undefined ? "It stays loaded until its card is needed." : `It is unloaded after ${counted(idleS, "idle second")}.`;
}

function reasons({ cards, reason, state, transfers, unloadInS }) {
  const onCard = ({ node, gpu, state, reason }) =>
    el("li", el("strong", `${node} · card ${gpu}`), state !== "ready" && ` (${state})`, " ", prose(reason ?? ""));
  return el(
    "ul.reasons",
    cards.map(onCard),
    reason && !(state === "fetching" && transfers.length) && el(state === "unavailable" ? "li.obstacle" : "li", prose(reason)),
    unloadInS !== undefined && el("li", `Without a request, it is unloaded in ${lasting(unloadInS * 1000)}.`),
  );
}

function modelRow(entry, isOperator) {
  const { model, source, ctx, onDisk } = entry;
  const disks = onDisk.length ? `on the ${onDisk.length === 1 ? "disk" : "disks"} of ${onDisk.join(", ")}` : "on no box's disk";
  const drop = el("button.small", { "data-action": "drop", "data-model": model, "aria-label": `Drop ${model}` }, "Drop");
  return el(
    "li.entry",
    { "data-key": `model ${model}`, "aria-label": model, tabindex: -1 },
    el("header", el("div.name.grow", el("h3", model), entry.capabilities.map((name) => el("span.tag", name))), pill(entry.state), isOperator && drop),
    el("p.facts", el("span", { title: `SHA-256 ${entry.sha256}` }, source), " · ", dotted(size(entry.size), ctx && `${whole(ctx)} context`, entry.options, disks)),
    reasons(entry),
    entry.transfers.map((transfer) => transferView("div", transfer, `Fetching to ${transfer.node}`)),
    isOperator ? policyForm(entry) : el("p.facts", { "data-key": "policy" }, policyInWords(entry)),
  );
}

function additionRow(task) {
  if (task.error) return el("li", { "data-key": task.id }, el("p.problem.grow", `${task.model} was not added. `, prose(task.error)));
  return el("li.operation", { "data-key": task.id }, progress(dotted(`Adding ${task.model}`, task.task), task));
}

function explanation() {
  const copy = el("button.small", { "data-action": "copy", "aria-label": "Copy the command" }, "Copy");
  const advice = "List your models here. When a program names one, the room fetches it, loads it on a card without a pin, and answers.";
  return el("li.nothing", { "data-key": "empty" }, empty("The library is empty", advice, el("div.snippet", el("pre", ADD_COMMAND), copy)));
}

export function libraryRows({ models, additions, boxes, isUnread }, isOperator) {
  if (!models.length && boxes.length && boxes.every(isSleeping)) {
    return el("li.nothing", { "data-key": "asleep" }, empty("The boxes keep the library, and they sleep", "Wake one on the dashboard to see it or change it."));
  }
  const isUnknown = isUnread || !boxes.length;
  const unknown = el("li.nothing", { "data-key": "unknown" }, empty("The library is unknown", "The boxes keep it, and none has sent it."));
  return [additions.map(additionRow), models.map((entry) => modelRow(entry, isOperator)), !models.length && (isUnknown ? unknown : explanation())];
}
