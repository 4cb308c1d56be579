// Keeps the home page current. The gateway renders it, so that it also works without scripts.

import { askForText } from "./api.js";
import { chosenModel, offerModels, showChatState } from "./chat.js";
import { inContact, outOfContact } from "./contact.js";
import { byId, show } from "./dom.js";
import { poll } from "./polling.js";
import { initViewer, onViewerChange, refreshViewer } from "./viewer.js";

const PAUSE_MS = 2000;

async function refresh() {
  let html;
  try {
    [html] = await Promise.all([askForText(`/console/home?${new URLSearchParams({ model: chosenModel() })}`), refreshViewer()]);
  } catch (error) {
    return outOfContact(error);
  }
  const fresh = new DOMParser().parseFromString(html, "text/html");
  for (const part of fresh.querySelectorAll("[data-live]")) show(byId(part.id), [...part.childNodes]);
  offerModels(fresh.getElementById("model"));
  inContact();
}

/** The chat ends where the first screen does, however many lines the bar and the heading take. */
function fitChat() {
  const home = document.querySelector(".home");
  home.style.setProperty("--above", `${home.offsetTop}px`);
}

const resizes = new ResizeObserver(fitChat);
for (const part of document.querySelectorAll(".bar, .heading")) resizes.observe(part);
onViewerChange(showChatState);
byId("model").addEventListener("change", poll(refresh, PAUSE_MS));
initViewer();
