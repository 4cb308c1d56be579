// Keeps a page about the whole room current, and asks for a key if the viewer may not see it.

import { apiKey, ask } from "./api.js";
import { inContact, outOfContact } from "./contact.js";
import "./copy.js";
import { byId, el, empty, heading, show } from "./dom.js";
import { poll } from "./polling.js";
import { initViewer, loginButtons, onViewerChange, refreshViewer, viewer } from "./viewer.js";

const PAUSE_MS = 600;
const SLOW_PAUSE_MS = 10_000;

/** Tells a viewer who is not the operator why there are no buttons. */
export function operatorHint(what) {
  if (viewer.isOperator) return "";
  return viewer.canLogIn ? `Log in to ${what}` : "View only: this gateway does not hold the operator's key";
}

/** The heading on a gateway that is an ask-only member. `refusal` is the relay's. */
export function askOnlyHeading(what, refusal) {
  return heading("plain", `This gateway may not see ${what}`, `${refusal} The home page has the models and the chat.`);
}

/**
 * Polls `path`. `verdict` gives the heading for an answer, and `paint` shows the rest, if it `hasContent`.
 * `paintSlowly` runs when the page first shows, and then now and again.
 * Returns a function that asks at once, and waits until the answer is shown.
 */
export async function watchRoom({ path, title, name, verdict, paint, paintSlowly = () => {}, hasContent = () => true }) {
  const content = byId("cluster");
  let state = null;
  let isRefused = false;
  let [asked, shown] = [0, 0];

  function showGate(problem, advice) {
    [state, isRefused, content.hidden] = [null, true, true];
    inContact({ hasFigures: false });
    show(byId("state"), el("h1", title));
    show(byId("gate"), el("div.panel", empty(problem, advice, loginButtons())));
  }

  async function refresh() {
    if (isRefused) return refreshViewer(); // the gateway may come back without keys
    if (!viewer.admitted) return showGate(`${name} needs a key`, "Use `WRAPPER_API_KEY`, or a named key that may use every model.");
    const [number, wasShown, key, wasOperator] = [++asked, state !== null, apiKey.get(), viewer.isOperator];
    try {
      const answer = await ask(path);
      if (number < shown) return; // a later question was answered first
      [state, shown] = [answer, number];
    } catch (error) {
      if (key !== apiKey.get() || wasOperator !== viewer.isOperator) return;
      if (error.code === "limited_key") return showGate("This key may not see the cluster", error.message);
      if (error.code !== "invalid_api_key") outOfContact(error);
      return refreshViewer();
    }
    show(byId("state"), verdict(state));
    inContact();
    show(byId("gate"));
    paint(state);
    content.hidden = !hasContent(state);
    if (!wasShown) paintSlowly();
  }

  inContact({ hasFigures: false });
  await initViewer();
  const hurry = poll(refresh, PAUSE_MS);
  poll(async () => state && Promise.all([refreshViewer(), paintSlowly()]), SLOW_PAUSE_MS);
  onViewerChange(() => {
    isRefused = false;
    if (state) paint(state);
    hurry();
  });
  return refresh;
}
