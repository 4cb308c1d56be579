// Runs the chat on the home page. The conversation is kept only in this page.

import { Answer } from "./answer.js";
import { byId, el, onAction, show } from "./dom.js";
import { loginButtons, refreshViewer, viewer } from "./viewer.js";

const MAX_MESSAGES = 200;
const NEAR_THE_END_PX = 60;

const [turns, prompt, send, model] = ["turns", "prompt", "send", "model"].map(byId);
let messages = [];
let running = null;

export function showChatState() {
  const canAsk = viewer.admitted && Boolean(model.value);
  prompt.disabled = send.disabled = !canAsk && !running;
  model.hidden = !model.value;
  show(send, running ? "Stop" : "Send");
  byId("chat-hint").hidden = viewer.admitted && turns.hasChildNodes();
  show(byId("chat-hint"), hint());
}

function hint() {
  const saying = (title, words) => [el("strong", title), el("p", words)];
  if (!viewer.admitted) return [saying("The chat needs a key", "This gateway answers only those who have one."), loginButtons()];
  if (!model.value) return saying("No model to talk to", "The chat opens as soon as one is ready.");
  return saying("Try a model", "Each answer names the card that wrote it. Nothing is stored.");
}

function following(change) {
  const wasAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < NEAR_THE_END_PX;
  change();
  if (wasAtEnd) turns.scrollTop = turns.scrollHeight;
}

async function say(text) {
  const [conversation, question] = [messages, { role: "user", content: text }];
  const [answer, place] = [new Answer(), el("article.answer", { "aria-busy": "true" })];
  turns.append(el("p.question", text), place);
  while (turns.children.length > MAX_MESSAGES) turns.firstChild.remove();
  turns.scrollTop = turns.scrollHeight;

  let frame = null;
  const paint = () => {
    frame = null;
    following(() => show(place, answer.view()));
  };
  running = new AbortController();
  showChatState();
  paint();
  const body = { model: model.value, messages: [...conversation, question] };
  await answer.stream(body, running.signal, () => (frame ??= requestAnimationFrame(paint)));
  running = null;
  paint();
  place.removeAttribute("aria-busy");

  if (answer.content) {
    conversation.push(question, { role: "assistant", content: answer.content });
    conversation.splice(0, conversation.length - MAX_MESSAGES);
  } else if (answer.problem) {
    prompt.value ||= text;
    await refreshViewer();
  }
  showChatState();
}

function submit() {
  const text = prompt.value.trim();
  if (!text || running) return;
  prompt.value = "";
  say(text);
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else submit();
  prompt.focus();
});

prompt.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  submit();
});

onAction("new-chat", () => {
  running?.abort();
  messages = [];
  turns.replaceChildren();
  showChatState();
  prompt.focus();
});
