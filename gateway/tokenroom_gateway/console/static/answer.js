// Streams one answer of the chat, and shows it.

import { call, Refusal } from "./api.js";
import { el, prose } from "./dom.js";
import { counted, dotted, duration, whole } from "./format.js";
import { markdown } from "./markdown.js";

const BROKE_OFF = "The connection to the gateway broke before the answer ended.";
const LOADS = "Loading the model. The answer starts once it is ready…";
const WAKES = "A sleeping box is being woken…";
const WAITS = {
  unloaded: LOADS,
  loading: LOADS,
  fetching: "A box is fetching the model's files. This can take minutes…",
  asleep: WAKES,
  waking: WAKES,
};

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

export class Answer {
  content = "";
  reasoning = "";
  cards = [];
  /** An agent's tool calls. Each is {at, tool, arguments}, where `at` is its place in the text, and gains {output, isError}. */
  steps = [];
  hosted = "";
  fallbackFor = "";
  result = null;
  problem = "";
  overflowed = false;
  stopped = false;

  constructor(model) {
    this.model = model;
  }

  /** One that was still streaming when its page closed counts as stopped. */
  static restored(fields) {
    const answer = Object.assign(new Answer(), fields);
    answer.stopped ||= !answer.ended;
    return answer;
  }

  /** Whether it ended in an error before any text. */
  get failed() {
    return Boolean(this.problem && !this.content);
  }

  get ended() {
    return Boolean(this.result || this.problem || this.stopped);
  }

  async stream(body, signal, onChange) {
    try {
      for await (const line of linesOf(await call("/console/chat", { body, signal }))) {
        this.#take(line);
        onChange();
      }
      if (!this.ended) this.problem = BROKE_OFF;
    } catch (error) {
      if (signal.aborted) this.stopped = true;
      else this.#fail(error instanceof Refusal ? error : { message: BROKE_OFF });
    }
  }

  #fail({ message, code }) {
    this.problem = message;
    this.overflowed = code === "context_length_exceeded";
  }

  #take(line) {
    this.content += line.content ?? "";
    this.reasoning += line.reasoning ?? "";
    if (line.step) this.steps[line.step.number] = { at: this.content.length, ...this.steps[line.step.number], ...line.step };
    this.result = line.done ?? null;
    if (line.error) this.#fail(line.error);
    const { model, node, gpu, hosted, fallbackFor } = line.done ?? line;
    this.hosted = hosted || this.hosted;
    this.fallbackFor = fallbackFor || this.fallbackFor;
    this.model = model || this.model;
    const card = node && `${node} · card ${gpu}`;
    if (card && card !== this.cards.at(-1)) this.cards.push(card);
  }

  /** `isFirst` says that no earlier turn takes up the context, and `state` is the model's. */
  view({ isFirst, state }) {
    const thinking = !this.ended && !this.content;
    const cards = this.cards.map((card, index) => [
      index > 0 && "continued on",
      el(index === this.cards.length - 1 ? "span.pill.accent" : "span.pill.warn", card),
    ]);
    return [
      this.reasoning &&
        el("details", el("summary", thinking ? "Thinking…" : "Reasoning"), el("p", this.reasoning)),
      this.steps.map((step, n) => [this.#words(this.steps[n - 1]?.at, step.at), this.#step(step)]),
      this.#words(this.steps.at(-1)?.at),
      thinking && !this.reasoning && !this.steps.length && el("p.muted", { "data-key": "wait" }, WAITS[state] ?? "Waiting for a card…"),
      this.#trouble(isFirst),
      el(
        "footer",
        el("strong.model", this.model),
        this.fallbackFor && el("span.pill.warn", { "data-key": "fallback" }, `in place of ${this.fallbackFor}`),
        this.hosted && el("span.pill.warn", { "data-key": "hosted" }, `left the house: hosted by ${this.hosted}`),
        cards,
        el("span", { "data-key": "figures" }, this.#figures()),
        this.ended && this.content && el("button.small", { "data-action": "copy-answer", "aria-label": "Copy the answer" }, "Copy"),
      ),
    ];
  }

  #words(from, to) {
    return el("div.words", markdown(this.content.slice(from, to)));
  }

  /** A tool's arguments and output are plain text, never Markdown. */
  #step({ number, tool, arguments: given, output, isError }) {
    const unfinished = this.ended ? ["warn", "stopped"] : ["accent", "running"];
    const [mood, state] = output === undefined ? unfinished : isError ? ["warn", "failed"] : ["good", "done"];
    return el(
      "details.step",
      { "data-key": `step-${number}` },
      el("summary", el("code", tool), " ", el(`span.pill.${mood}`, state)),
      el("p", el("strong", "Arguments "), el("span.arguments", given)),
      output !== undefined && el("p", el("strong", "Output "), el("span.output", output)),
    );
  }

  /** What went wrong. A full conversation points to New chat. */
  #trouble(isFirst) {
    const newChat = el("button.small", { "data-action": "new-chat" }, "New chat");
    const full = (tag, words) => el(tag, { title: this.problem || null }, el("span.grow", words), newChat);
    if (this.overflowed && !isFirst) return full("div.full.problem", "The conversation is too long for the model. Shorten your message, or start anew.");
    if (this.problem) return el("p.problem", prose(this.problem));
    const isCutOff = this.result?.finish_reason === "length";
    return isCutOff && !isFirst && full("div.full.muted", "The conversation may be full. A new one leaves more room for the answer.");
  }

  #figures() {
    if (!this.result) return this.stopped ? "Stopped" : "";
    const { usage, firstTokenMs, elapsedMs, finish_reason: ending } = this.result;
    const [tokens, writingMs] = [usage.completion_tokens, elapsedMs - firstTokenMs];
    const isTimed = firstTokenMs !== null && !this.steps.length; // the time includes the tools'
    return dotted(
      counted(tokens, "token"),
      isTimed && tokens > 1 && writingMs > 0 && `${whole(((tokens - 1) * 1000) / writingMs)} tokens/s`,
      isTimed && `first after ${duration(firstTokenMs)}`,
      ending === "length" && "cut off at the length limit",
    );
  }
}
