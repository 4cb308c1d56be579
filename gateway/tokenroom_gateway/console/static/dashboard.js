// Keeps the dashboard current.

import * as activity from "./activity.js";
import { apiKey, ask } from "./api.js";
import { boxViews } from "./boxes.js";
import "./copy.js";
import { byId, el, empty, heading, onAction, show } from "./dom.js";
import { openLoadForm } from "./load-form.js";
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
  show(byId("state"), verdict(state));
  show(byId("gate"));
  show(byId("summary"), summary(state));
  show(byId("boxes-hint"), operatorHint());
  show(byId("boxes"), boxViews(state, viewer.isOperator));
  for (const [id, view] of Object.entries(activity)) show(byId(id), view(state));
  cluster.hidden = false;
  cluster.classList.remove("stale");
}

function showGate(title, advice) {
  state = null;
  isRefused = true;
  cluster.hidden = true;
  show(byId("state"), el("h1", "Dashboard"));
  show(byId("gate"), el("div.panel", empty(title, advice, loginButtons())));
}

async function refresh() {
  if (isRefused) return;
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
    show(byId("state"), heading("bad", "Out of contact", error.message));
    cluster.classList.add("stale");
    return refreshViewer();
  }
  showCluster();
  followOrders(state.boxes);
  if (!wasShown) refreshUsage();
}

async function refreshSlowly() {
  if (state) await Promise.all([refreshViewer(), refreshUsage()]);
}

onAction("load", ({ dataset }) => openLoadForm(state.boxes.find((box) => box.node === dataset.node), dataset));

await initViewer();
const refreshNow = poll(refresh, PAUSE_MS);
poll(refreshSlowly, SLOW_PAUSE_MS);
onViewerChange(() => {
  isRefused = false;
  if (state) showCluster();
  refreshNow();
});
