// Opens modal dialogs, and submits their forms.

import { byId, onAction, prose, show } from "./dom.js";

onAction("close", (button) => button.closest("dialog").close());

export function open(dialog, problem = "") {
  show(dialog.querySelector(".problem"), prose(problem));
  if (!dialog.open) dialog.showModal();
}

/** Closes the dialog if `submit` succeeds. Otherwise it stays, with the reason. */
export function onSubmit(dialog, submit) {
  const form = dialog.querySelector("form");
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (form.hasAttribute("aria-busy")) return;
    form.setAttribute("aria-busy", "true");
    try {
      await submit(form.elements);
      dialog.close();
    } catch (error) {
      open(dialog, error.message);
    } finally {
      form.removeAttribute("aria-busy");
    }
  });
}

export function confirmed(question, consequence, verb) {
  const dialog = byId("confirm-dialog");
  show(byId("confirm-title"), question);
  show(byId("confirm-words"), consequence);
  show(byId("confirm-yes"), verb);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onsubmit = (event) => resolve(event.submitter.value === "yes");
    // This event comes late, so it may be that of the question before.
    dialog.onclose = () => dialog.open || resolve(false);
  });
}
