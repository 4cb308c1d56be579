// Tracks who uses the page (a guest, the holder of an API key or the operator), and logs them in.

import { apiKey, ask, proof } from "./api.js";
import { onSubmit, open } from "./dialogs.js";
import { byId, el, onAction, show } from "./dom.js";
import "./focus.js";
import { shellWord } from "./format.js";
import { toast } from "./toasts.js";

const LOGIN_MARK = "#login=";
const LOGIN_COMMAND = `tokenroom console --url ${shellWord(location.origin)}`;

export const viewer = { needsKey: false, admitted: true, canLogIn: false, isOperator: false };
const listeners = [];

export const onViewerChange = (listener) => listeners.push(listener);

export async function refreshViewer() {
  const [sentProof, sentKey] = [proof.get(), apiKey.get()];
  const found = await ask("/console/viewer").catch(() => null);
  if (!found || sentProof !== proof.get() || sentKey !== apiKey.get()) return;
  if (sentProof && !found.isOperator) {
    proof.set(null);
    toast(`Your login has ended. Run \`${LOGIN_COMMAND}\` for a new one.`, "warn");
    return refreshViewer();
  }
  const before = JSON.stringify(viewer);
  Object.assign(viewer, found);
  if (!viewer.needsKey) byId("key-dialog").close();
  showAccount();
  if (JSON.stringify(viewer) !== before) listeners.forEach((listener) => listener());
}

export const askForKey = () => open(byId("key-dialog"));

/** The buttons that let a guest in. */
export function loginButtons() {
  const login = viewer.canLogIn && el("button", { "data-action": "log-in" }, "Log in as the operator");
  return el("div.buttons", el("button.primary", { "data-action": "enter-key" }, "Enter an API key"), login);
}

function showAccount() {
  const button = (action, label) => el("button.small", { "data-action": action }, label);
  if (viewer.isOperator) {
    show(byId("account"), el("span.pill.accent", "Operator"), button("log-out", "Log out"));
  } else {
    const key = apiKey.get() && button("forget-key", "Forget key");
    show(byId("account"), key, viewer.canLogIn && button("log-in", "Log in"));
  }
}

async function logIn(linkOrCode) {
  const loginCode = linkOrCode.split(LOGIN_MARK).at(-1).trim();
  proof.set((await ask("/console/login", { body: {}, loginCode })).proof);
  await refreshViewer();
}

async function logInFromAddress() {
  const fragment = location.hash;
  if (!fragment.startsWith(LOGIN_MARK)) return;
  history.replaceState(null, "", location.pathname);
  await logIn(fragment).catch((error) => open(byId("login-dialog"), error.message));
}

async function useKey(key) {
  if (!(await ask("/console/viewer", { key })).admitted) throw new Error("The gateway does not know that key.");
  apiKey.set(key);
  await refreshViewer();
  listeners.forEach((listener) => listener());
}

async function useNoKey() {
  apiKey.set(null);
  await refreshViewer();
}

async function logOut() {
  await ask("/console/logout", { body: {} }).catch((error) => toast(error.message, "bad"));
  proof.set(null);
  await refreshViewer();
}

export async function initViewer() {
  const [keyDialog, loginDialog] = [byId("key-dialog"), byId("login-dialog")];
  show(byId("login-command"), LOGIN_COMMAND);
  onAction("enter-key", askForKey);
  onAction("log-in", () => open(loginDialog));
  onAction("forget-key", useNoKey);
  onAction("log-out", logOut);
  onSubmit(keyDialog, ({ entered }) => useKey(entered.value.trim()));
  onSubmit(loginDialog, ({ entered }) => logIn(entered.value));
  for (const dialog of [keyDialog, loginDialog]) {
    dialog.addEventListener("close", () => dialog.querySelector("form").reset());
  }
  addEventListener("hashchange", logInFromAddress);
  await logInFromAddress();
  await refreshViewer();
}
