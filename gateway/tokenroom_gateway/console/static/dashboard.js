// Keeps the dashboard current.

import * as activity from "./activity.js";
import { boxViews } from "./boxes.js";
import { byId, show } from "./dom.js";
import { updateLoadForm } from "./load-form.js";
import { followOrders } from "./orders.js";
import { operatorHint, watchRoom } from "./room-page.js";
import { summary, verdict } from "./summary.js";
import { refreshUsage } from "./usage.js";
import { viewer } from "./viewer.js";

function paint(state) {
  for (const part of byId("cluster").children) part.hidden = Boolean(state.refusal) && part.id !== "own-usage";
  show(byId("summary"), summary(state));
  show(byId("boxes-hint"), operatorHint("load, pause and wake"));
  show(byId("boxes"), boxViews(state, viewer.isOperator));
  for (const [id, view] of Object.entries(activity)) show(byId(id), view(state));
  updateLoadForm(state.boxes);
  followOrders(state.boxes);
}

watchRoom({ path: "/console/state", title: "Dashboard", name: "The dashboard", verdict, paint, paintSlowly: refreshUsage });
