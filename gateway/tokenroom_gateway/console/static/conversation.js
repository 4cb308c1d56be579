// Holds the chat's turns, and keeps them in the tab's storage so that they outlive the page.

import { Answer } from "./answer.js";
import { kept } from "./storage.js";

const VERSION = 1;
const MAX_TURNS = 100;

const stored = kept("sessionStorage", "tokenroom.chat");

export class Conversation {
  /** Each is {question, answer}. */
  turns = [];
  /** Empty until the user chooses a model or talks to one. */
  model = "";
  draft = "";

  static restored() {
    const conversation = new Conversation();
    try {
      const { version, turns, model, draft } = JSON.parse(stored.get());
      if (version !== VERSION) return conversation;
      const revived = turns.map(({ question, answer }) => ({ question, answer: Answer.restored(answer) }));
      return Object.assign(conversation, { turns: revived, model, draft });
    } catch {
      return conversation; // nothing was saved
    }
  }

  /** If the storage is full, the latest turns are saved. */
  save() {
    let { turns } = this;
    while (!stored.set(JSON.stringify({ ...this, turns, version: VERSION })) && turns.length) {
      turns = turns.slice(Math.ceil(turns.length / 4));
    }
  }

  add(question) {
    const turn = { question, answer: new Answer(this.model) };
    this.turns = [...this.turns, turn].slice(-MAX_TURNS);
    return turn;
  }

  /** What the model is sent. A question without an answer joins the next, as roles must alternate. */
  messages() {
    const messages = [];
    for (const { question, answer } of this.turns.filter((turn) => !turn.answer.failed)) {
      if (messages.at(-1)?.role === "user") messages.at(-1).content += `\n\n${question}`;
      else messages.push({ role: "user", content: question });
      if (answer.content) messages.push({ role: "assistant", content: answer.content });
    }
    return messages;
  }
}
