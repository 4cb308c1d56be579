// Keeps the models page current, and drops models from the library.

import { sourceFacts, updateAddForm } from "./add-form.js";
import { cardRows } from "./card-rows.js";
import { confirmed } from "./dialogs.js";
import { byId, el, heading, onAction, show } from "./dom.js";
import { counted, listed } from "./format.js";
import { libraryRows } from "./library-rows.js";
import { runPolicyForms, syncPolicyForms } from "./policy-form.js";
import { isSleeping, restSentences } from "./rest.js";
import { askOnlyHeading, operatorHint, watchRoom } from "./room-page.js";
import { announce, resultOf, startTask } from "./tasks.js";
import { toast } from "./toasts.js";
import { viewer } from "./viewer.js";

const UNREAD = "The boxes have a newer library than this page. They did not send it, or a key that this gateway does not know signed it.";

let state = null;

function verdict({ fault, linked, refusal, isUnread, models, boxes, lost }) {
  if (fault) return heading("bad", linked ? "The cluster has no bridge" : "The room is out of reach", fault);
  if (refusal) return askOnlyHeading("the library", refusal);
  if (!boxes.length) return heading("warn", "No box is online", "The boxes keep the library, and load its models. Start one with `tokenroom box`.");
  if (isUnread) return heading("warn", "The library cannot be read", UNREAD);
  const named = (state) => models.filter((entry) => entry.state === state).map((entry) => entry.model);
  const pins = new Set(boxes.flatMap((box) => box.cards).filter((card) => card.source && !card.givesWay).map((card) => card.model));
  const words = [
    models.length > 0 && `${named("loaded").length} of ${models.length} loaded.`,
    pins.size > 0 && `${counted(pins.size, "model is", "models are")} pinned.`,
    lost.length > 0 && `${counted(lost.length, "box is", "boxes are")} offline.`,
    ...restSentences(boxes),
  ];
  const saying = (mood, title) => heading(mood, title, words.filter(Boolean).join(" ") || "Nothing loads on demand yet.");
  if (named("unavailable").length) return saying("warn", `${listed(named("unavailable"))} cannot be loaded`);
  if (!models.length && boxes.every(isSleeping)) return saying("plain", "The boxes sleep");
  if (!models.length) return saying("plain", "No models in the library");
  return saying(lost.length ? "warn" : "good", `${counted(models.length, "model")} in the library`);
}

function foundRow(found) {
  const { source, model } = found;
  const label = source.startsWith(found.owner) ? source.slice(found.owner.length + 1) : source; // the folder is named below
  const add = el("button.small", { "data-action": "add", "data-source": source, "data-model": model, "aria-label": `Add ${source}` }, "Add");
  return el("li", { "data-key": source }, el("div.grow", el("span", { title: source }, label), el("p.facts", sourceFacts(found))), viewer.isOperator && add);
}

function paint(latest = state) {
  state = latest;
  const unused = state.sources.filter(({ source }) => !state.models.some((entry) => entry.source === source));
  const add = el("button.small.primary", { "data-action": "add" }, "Add a model");
  show(byId("library-tools"), viewer.isOperator ? add : el("span.muted", operatorHint("add, change and drop")));
  show(byId("library"), libraryRows(state, viewer.isOperator));
  show(byId("cards"), cardRows(state));
  show(byId("found"), unused.map(foundRow));
  byId("found-panel").hidden = !unused.length;
  syncPolicyForms(state.models);
  updateAddForm(state);
}

const refresh = await watchRoom({ path: "/console/models", title: "Models", name: "The models page", verdict, paint, hasContent: (state) => !state.refusal });
runPolicyForms(() => paint(), refresh);

onAction("drop", async ({ dataset: { model } }) => {
  const consequence = "Running answers finish, and then it is unloaded and no longer listed. Its pins stay, and so do its files until the disk is needed.";
  if (!(await confirmed(`Drop ${model}?`, consequence, "Drop"))) return;
  try {
    const result = await resultOf(await startTask({ action: "drop", model }));
    await refresh();
    announce(`${model} has left the library.`, result);
  } catch (error) {
    toast(error.message, "bad");
  }
});
