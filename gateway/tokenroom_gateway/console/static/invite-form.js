// Runs the form that invites a machine, and shows its line once. The line is kept nowhere else.

import { ask } from "./api.js";
import { copy } from "./copy.js";
import { onSubmit, open } from "./dialogs.js";
import { byId, el, onAction, prose, show } from "./dom.js";
import { unconfirmedWarning } from "./member-rows.js";
import { atItsField, check, fillAfresh, given } from "./model-form.js";
import { onViewerChange, viewer } from "./viewer.js";

const [formDialog, lineDialog] = [byId("invite-dialog"), byId("line-dialog")];
const form = formDialog.querySelector("form");

function showLine(name, { line, validS, where, unconfirmedRelays }) {
  const expiry = new Date(Date.now() + validS * 1000).toLocaleString("en", { dateStyle: "medium", timeStyle: "short" });
  const [destination, ...advice] = where;
  const warnings = [...advice, ...(unconfirmedRelays ? [unconfirmedWarning(unconfirmedRelays)] : [])];
  show(byId("line-title"), `The invitation for ${name}`);
  show(byId("line"), line);
  show(byId("line-facts"), el("p", `It works once, and expires on ${expiry}.`), el("p", destination), warnings.map((words) => el("p.warn", prose(words))));
  lineDialog.showModal();
}

function forgetLine() {
  show(byId("line"));
  show(byId("line-copied"));
  lineDialog.close();
}

/** The dialog says how it went, since its backdrop covers the toasts. */
async function copyLine() {
  const isCopied = await copy(byId("line"), byId("line").textContent);
  show(byId("line-copied"), isCopied ? "Copied." : "It is selected, so copy it by hand.");
}

async function invite(fields) {
  const name = fields.name.value.trim();
  try {
    check(fields);
    const body = { name, rights: fields.rights.value, ...given({ address: fields.address.value.trim() }) };
    return [name, await ask("/console/invitations", { body })];
  } catch (error) {
    if (error.code === "bad_request") fields.name.focus();
    throw atItsField(form, error);
  }
}

export function runInviteForm(refresh) {
  onAction("invite", () => {
    fillAfresh(form, {});
    open(formDialog);
  });
  onAction("copy-line", copyLine);
  onSubmit(formDialog, async (fields) => {
    const made = await invite(fields);
    formDialog.close(); // first, so that the focus returns to the page after the line
    showLine(...made);
    refresh();
  });
  lineDialog.addEventListener("close", () => lineDialog.open || forgetLine()); // this event comes late
  addEventListener("pagehide", forgetLine); // or Back would show it again
  onViewerChange(() => viewer.isOperator || forgetLine());
}
