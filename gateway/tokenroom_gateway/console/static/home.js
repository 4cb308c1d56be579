// Keeps the home page current. The gateway renders it, so that it also works without scripts.

import { call, SILENT } from "./api.js";
import { showChatState } from "./chat.js";
import "./copy.js";
import { byId, heading, show } from "./dom.js";
import { poll } from "./polling.js";
import { initViewer, onViewerChange } from "./viewer.js";

const PAUSE_MS = 2000;

async function refresh() {
  try {
    const response = await call(`/console/home?${new URLSearchParams({ model: byId("model").value })}`);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    for (const part of fresh.querySelectorAll("[data-live]")) show(byId(part.id), [...part.childNodes]);
  } catch {
    show(byId("state"), heading("bad", "Out of contact", SILENT));
  }
  showChatState();
}

onViewerChange(showChatState);
showChatState();
byId("model").addEventListener("change", poll(refresh, PAUSE_MS));
initViewer();
