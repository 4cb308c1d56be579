// Runs the chat on the home page.

import { Conversation } from "./conversation.js";
import { copy } from "./copy.js";
import { byId, el, onAction, show } from "./dom.js";
import { followEnd } from "./scrolling.js";
import { askForKey, loginButtons, refreshViewer, viewer } from "./viewer.js";

const [turns, prompt, send, select] = ["turns", "prompt", "send", "model"].map(byId);
const follow = followEnd(turns);
const turnOf = new WeakMap();
const statesIn = (list) => new Map([...list.options].map((option) => [option.value, option.dataset.state]));
const REMARKS = { loaded: "", unloaded: " (on demand)", loading: " (loading)", fetching: " (fetching)", hosted: " (hosted)" };

let conversation = null;
let offered = statesIn(select);
let suggested = select.value;
let running = null;

export const chosenModel = () => conversation.model || suggested;

/** Takes the models from a fresh copy of the list. The chosen one stays, even while it is away. */
export function offerModels(list) {
  [offered, suggested] = [statesIn(list), list.value];
  showChatState();
  if (running && turns.lastChild) paint(turns.lastChild); // it says what the answer waits for
}

export function showChatState() {
  const chosen = chosenModel();
  const option = (name) => el("option", { value: name, "data-key": name }, name, REMARKS[offered.get(name)] ?? " (unavailable)");
  show(select, [...new Set([...offered.keys(), chosen])].filter(Boolean).map(option));
  if (select.value !== chosen) select.value = chosen;
  select.hidden = !chosen;
  // Nothing is disabled, because that would take the focus away from someone who is typing.
  send.setAttribute("aria-disabled", !running && !(viewer.admitted && chosen));
  show(send, running ? "Stop" : "Send");
  byId("chat-hint").hidden = viewer.admitted && turns.hasChildNodes();
  show(byId("chat-hint"), hint());
}

function hint() {
  const saying = (title, words) => [el("strong", title), el("p", words)];
  if (!viewer.admitted) return [saying("The chat needs a key", "This gateway answers only those who have one."), loginButtons()];
  if (!chosenModel()) return saying("No model to talk to", "The chat opens as soon as one is ready.");
  return saying("Try a model", "Each answer names the model and the card that wrote it. The conversation stays in this tab.");
}

function paint(place) {
  const { question, answer } = turnOf.get(place);
  const isFirst = conversation.turns.find((turn) => !turn.answer.failed || turn.answer === answer)?.answer === answer;
  show(
    place,
    el("p.question", question),
    answer.failed && el("p.unsent", "Not added to the conversation"),
    el("article.answer", { "aria-busy": !answer.ended && "true" }, answer.view({ isFirst, state: offered.get(answer.model) })),
  );
}

function placeFor(turn) {
  const place = el("div.turn");
  turnOf.set(place, turn);
  paint(place);
  return place;
}

async function say(text) {
  conversation.model = chosenModel();
  const turn = conversation.add(text);
  const [{ answer }, place] = [turn, placeFor(turn)];
  turns.append(place);
  while (turns.children.length > conversation.turns.length) turns.firstChild.remove();
  const request = (running = new AbortController());
  showChatState();
  follow(true);
  save(); // a page that Back revives may read the conversation before this one's `pagehide`

  let frame = null;
  const repaint = () => {
    frame = null;
    paint(place);
    follow();
  };
  const body = { model: conversation.model, messages: conversation.messages() };
  await answer.stream(body, request.signal, () => (frame ??= requestAnimationFrame(repaint)));
  if (running === request) running = null;
  if (answer.failed) prompt.value ||= text;
  paint(place);
  showChatState();
  follow(Boolean(answer.problem));
  save();
  if (answer.failed) await refreshViewer();
}

function submit() {
  const text = prompt.value.trim();
  if (!viewer.admitted) return askForKey();
  if (!text || running || !chosenModel()) return;
  prompt.value = "";
  say(text);
}

function save() {
  conversation.draft = prompt.value;
  conversation.save();
}

function restore() {
  conversation = Conversation.restored();
  prompt.value = conversation.draft || prompt.value;
  turns.replaceChildren(...conversation.turns.map(placeFor));
  showChatState();
  follow(true);
}

send.addEventListener("click", (event) => {
  prompt.focus();
  if (event.detail > 1) return; // by the second half of a double click, Send has become Stop
  if (running) running.abort();
  else submit();
});

prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  submit();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !document.querySelector("dialog[open]")) running?.abort();
});

select.addEventListener("change", () => {
  conversation.model = select.value;
  showChatState();
});

onAction("new-chat", () => {
  running?.abort();
  conversation.turns = [];
  turns.replaceChildren();
  showChatState();
  save();
  prompt.focus();
});

onAction("copy-answer", (button) => {
  const place = button.closest(".turn");
  copy([...place.querySelectorAll(".words")].at(-1), turnOf.get(place).answer.content);
});

// A phone may discard a hidden tab without a `pagehide`.
document.addEventListener("visibilitychange", () => document.hidden && save());
addEventListener("pagehide", () => {
  running?.abort();
  save();
});
// Back may revive a page that is older than the stored conversation.
addEventListener("pageshow", (event) => event.persisted && restore());
restore();
