// Runs the small form in each row of the library, which changes a model's copies and idle time.

import { Refusal } from "./api.js";
import { el, onAction, prose } from "./dom.js";
import { atItsField } from "./model-form.js";
import { announce, resultOf, startTask } from "./tasks.js";

/** By model: what was typed and is not saved, as {typed, problem, isSaving}. */
const drafts = new Map();

const modelOf = (element) => element.closest("form.policy")?.dataset.model;

export function policyForm({ model, copies, idleS }) {
  const { typed = {}, problem, isSaving } = drafts.get(model) ?? {};
  const field = (name, label, saved, placeholder) => {
    const values = { "data-saved": saved ?? "", value: typed[name] ?? saved ?? "" };
    return el("label", label, el("input", { name, inputmode: "numeric", autocomplete: "off", placeholder, "aria-label": `${label} for ${model}`, ...values }));
  };
  return el(
    "form.policy",
    { "data-model": model, "aria-busy": isSaving && "true", novalidate: true },
    field("copies", "Copies kept", copies, "0"),
    field("idleS", "Idle seconds", idleS, "No limit"),
    drafts.has(model) && [
      el("button.small.primary", { "data-key": "save", "aria-label": `Save ${model}` }, isSaving ? "Saving…" : "Save"),
      !isSaving && el("button.small", { type: "button", "data-action": "undo-policy", "aria-label": `Undo the change to ${model}` }, "Undo"),
    ],
    problem && el("p.problem", { role: "alert" }, prose(problem)),
  );
}

/** Call it after painting. A field that was ever typed in no longer follows its `value` attribute. */
export function syncPolicyForms(models) {
  for (const model of drafts.keys()) if (!models.some((entry) => entry.model === model)) drafts.delete(model);
  for (const input of document.querySelectorAll(".policy input")) {
    if (input.value !== input.defaultValue) input.value = input.defaultValue;
  }
}

function changeOf(typed) {
  const entries = Object.entries(typed).map(([name, text]) => {
    if (!/^\s*\d*\s*$/.test(text)) throw new Refusal("should be a whole number, 0 or more.", "bad_request", name);
    return [name, text.trim() || name === "copies" ? Math.min(Number(text), Number.MAX_SAFE_INTEGER) : null];
  });
  return Object.fromEntries(entries);
}

/** `repaint` shows the page's state again, and `refresh` first asks the gateway for it. */
export function runPolicyForms(repaint, refresh) {
  document.addEventListener("input", ({ target }) => {
    const model = modelOf(target);
    if (model === undefined) return;
    const draft = drafts.get(model) ?? { typed: {} };
    draft.typed = { ...draft.typed, [target.name]: target.value };
    if (target.value === target.dataset.saved && !draft.isSaving) delete draft.typed[target.name];
    if (Object.keys(draft.typed).length) drafts.set(model, Object.assign(draft, { problem: null }));
    else drafts.delete(model);
    repaint();
  });

  document.addEventListener("submit", async (event) => {
    const [form, model] = [event.target, modelOf(event.target)];
    if (model === undefined) return;
    event.preventDefault();
    const draft = drafts.get(model);
    if (!draft || draft.isSaving) return;
    const { typed } = Object.assign(draft, { isSaving: true, problem: null });
    repaint();
    try {
      const result = await resultOf(await startTask({ action: "change", model, ...changeOf(typed) }));
      await refresh();
      if (draft.typed === typed) drafts.delete(model); // unless more was typed meanwhile
      announce(`${model} is changed.`, result);
    } catch (error) {
      draft.problem = atItsField(form, error).message;
    }
    draft.isSaving = false;
    repaint();
  });

  onAction("undo-policy", (button) => {
    drafts.delete(modelOf(button));
    repaint();
  });
}
