// Runs the form that adds a model to the library, with its fit preview.

import { ask } from "./api.js";
import { confirmed, onSubmit, open } from "./dialogs.js";
import { byId, el, onAction, show } from "./dom.js";
import { fitPreview } from "./fit-preview.js";
import { dotted, size } from "./format.js";
import { atItsField, check, fillAfresh, given, sourceAndOptions } from "./model-form.js";
import { progress } from "./progress.js";
import { announce, resultOf, startTask } from "./tasks.js";
import { toast } from "./toasts.js";

const NOT_ABOUT_FIT = ["model", "copies", "idleS", "node"];

const dialog = byId("add-dialog");
const form = dialog.querySelector("form");

let boxes = [];
/** Ends when the form that is open now closes. */
let opening = new AbortController();
/** Stands for the preview that the form's values belong to. */
let preview = null;

export const sourceFacts = ({ owner, size: bytes, nodes }) => dotted(owner, bytes > 0 && size(bytes), `on ${nodes.join(", ")}`);

export function updateAddForm(state) {
  boxes = state.boxes;
  const option = (value, label) => el("option", { value, "data-key": value }, label);
  show(byId("sources"), state.sources.map((found) => option(found.source, sourceFacts(found))));
  const nodes = new Set([...boxes.map((box) => box.node), form.elements.node.value].filter(Boolean));
  show(form.elements.node, option("", "Any box's"), [...nodes].map((node) => option(node, node)));
}

/** Returns a name for a source, such as qwen3-8b for hf:Qwen/Qwen3-8B-GGUF:Q4_K_M. */
function nameFor(source) {
  const path = source.startsWith("hf:") ? source.split(":")[1] : source.replace(/^ollama:|:latest$/g, "");
  return path.split(/[/\\]/).at(-1).replace(/[.-]gguf$|\.bin$/i, "").toLowerCase();
}

function dropPreview() {
  preview = null;
  show(byId("fit"));
}

const working = (task, otherwise) => el("div.operation", progress(task.task || otherwise, task));

async function previewFit() {
  dropPreview();
  open(dialog);
  const own = (preview = Symbol("preview"));
  const isWanted = () => preview === own;
  const showHere = (view) => isWanted() && show(byId("fit"), view);
  try {
    check([...form.elements].filter((field) => !NOT_ABOUT_FIT.includes(field.name)));
    const task = await startTask({ action: "fit", ...sourceAndOptions(form.elements) });
    const result = await resultOf(task, (step) => showHere(working(step, "Asking the boxes")), isWanted);
    if (!isWanted()) return;
    showHere(fitPreview(result.boxes, boxes));
    byId("fit").scrollIntoView({ block: "nearest" });
  } catch (error) {
    if (!isWanted()) return;
    dropPreview();
    open(dialog, atItsField(form, error).message);
  }
}

function additionOf(fields) {
  check(fields);
  const idleS = fields.idleS.value ? Number(fields.idleS.value) : null;
  const policy = given({ copies: Number(fields.copies.value), node: fields.node.value });
  return { action: "add", model: fields.model.value.trim(), idleS, ...policy, ...sourceAndOptions(fields) };
}

/** Returns whether the library has that name now, once the operator has agreed to replace it. */
async function confirmReplacing({ model, source }) {
  const old = (await ask("/console/models")).models.find((entry) => entry.model === model);
  if (!old) return false;
  const consequence = `It is ${old.source} now. It becomes ${source}, with this form's settings and none of its old ones.`;
  if (await confirmed(`Replace ${model}?`, consequence, "Replace")) return true;
  throw new Error("Nothing was changed. Choose another name, or cancel.");
}

/** Follows an addition in the form. If the form closes first, the addition goes on without it. */
async function follow(task, closing) {
  const showHere = (view) => closing.aborted || show(byId("add-progress"), view);
  const hint = el("small", "You can close this form. The model is still added.");
  show(byId("add-close"), "Close");
  const adding = resultOf(task, (step) => showHere([working(step, "Asking the boxes"), hint.cloneNode(true)])).then(
    (result) => announce(`${task.model} is in the library.`, result),
    (error) => {
      if (!closing.aborted) throw error;
      toast(`${task.model} was not added. ${error.message}`, "bad");
    },
  );
  try {
    await Promise.race([adding, new Promise((resolve) => (closing.aborted ? resolve() : (closing.onabort = resolve)))]);
  } finally {
    show(byId("add-progress"));
    show(byId("add-close"), "Cancel");
  }
}

onSubmit(dialog, async (fields) => {
  const closing = opening.signal;
  try {
    const addition = additionOf(fields);
    open(dialog); // clears an earlier mistake
    const replace = await confirmReplacing(addition);
    if (!closing.aborted) await follow(await startTask({ ...addition, replace }), closing);
  } catch (error) {
    throw atItsField(form, error);
  }
});

// A preview is only true for the values that it was made with.
form.addEventListener("input", ({ target }) => NOT_ABOUT_FIT.includes(target.name) || dropPreview());
form.elements.source.addEventListener("change", ({ target }) => {
  if (document.activeElement !== form.elements.model) form.elements.model.value ||= nameFor(target.value.trim());
});
dialog.addEventListener("close", () => {
  if (dialog.open) return; // this event comes late
  opening.abort();
  dropPreview();
});

onAction("preview-fit", previewFit);
onAction("add", ({ dataset: { model, source } }) => {
  opening.abort();
  opening = new AbortController();
  dropPreview();
  fillAfresh(form, { source, model: model ?? (source && nameFor(source)) });
  open(dialog);
});
