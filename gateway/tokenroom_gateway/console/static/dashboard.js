// Keeps the dashboard current.

import * as activity from "./activity.js";
import { apiKey, ask } from "./api.js";
import { boxViews } from "./boxes.js";
import { inContact, outOfContact } from "./contact.js";
import "./copy.js";
import { byId, el, empty, show } from "./dom.js";
import { updateLoadForm } from "./load-form.js";
import { followOrders } from "./orders.js";
import { poll } from "./polling.js";
import { summary, verdict } from "./summary.js";
import { refreshUsage } from "./usage.js";
import { initViewer, loginButtons, onViewerChange, refreshViewer, viewer } from "./viewer.js";

const PAUSE_MS = 600;
const SLOW_PAUSE_MS = 10_000;

const cluster = byId("cluster");
let state = null;
let isRefused = false;

function operatorHint() {
  if (viewer.isOperator) return "";
  return viewer.canLogIn ? "Log in to load, unload and drain" : "View only: this gateway does not hold the operator's key";
}

function showCluster() {
  show(byId("gate"));
  show(byId("summary"), summary(state));
  show(byId("boxes-hint"), operatorHint());
  show(byId("boxes"), boxViews(state, viewer.isOperator));
  for (const [id, view] of Object.entries(activity)) show(byId(id), view(state));
  cluster.hidden = false;
  updateLoadForm(state.boxes);
}

function showGate(title, advice) {
  state = null;
  isRefused = true;
  cluster.hidden = true;
  inContact({ hasFigures: false });
  show(byId("state"), el("h1", "Dashboard"));
  show(byId("gate"), el("div.panel", empty(title, advice, loginButtons())));
}

async function refresh() {
  if (isRefused) return refreshViewer(); // the gateway may come back without keys
  if (!viewer.admitted) {
    showGate("The dashboard needs a key", "Use `WRAPPER_API_KEY`, or a named key that may use every model.");
    return;
  }
  const [wasShown, key, wasOperator] = [state !== null, apiKey.get(), viewer.isOperator];
  try {
    state = await ask("/console/state");
  } catch (error) {
    if (key !== apiKey.get() || wasOperator !== viewer.isOperator) return;
    if (error.code === "limited_key") return showGate("This key may not see the cluster", error.message);
    if (error.code !== "invalid_api_key") outOfContact(error);
    return refreshViewer();
  }
  show(byId("state"), verdict(state));
  inContact();
  showCluster();
  followOrders(state.boxes);
  if (!wasShown) refreshUsage();
}

async function refreshSlowly() {
  if (state) await Promise.all([refreshViewer(), refreshUsage()]);
}

inContact({ hasFigures: false });
await initViewer();
const refreshNow = poll(refresh, PAUSE_MS);
poll(refreshSlowly, SLOW_PAUSE_MS);
onViewerChange(() => {
  isRefused = false;
  if (state) showCluster();
  refreshNow();
});
