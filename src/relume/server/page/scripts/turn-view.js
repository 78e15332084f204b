// A question and its answer on the page.

import { isAnsweredElsewhere, isTooMuch, runOf } from "./answering.js";
import { copyWithFeedback } from "./clipboard.js";
import { chosenAnswer } from "./conversation.js";
import { button, element, update } from "./dom.js";
import { MarkdownView } from "./markdown-view.js";
import { pictureElement } from "./pictures.js";
import { isAnswered } from "./prompt.js";
import { askInNewChat, edit, retry, retryWithLess, sendAllAgain, showNextAnswer } from "./turn-actions.js";
import { endingText, progressText, speedText } from "./wording.js";

const heading = (text) => element("h2", { className: "unseen" }, text);

export class TurnView {
  #chat;
  #turn;
  #buttons;
  #divider = element("p", { className: "divider aside" }, "The model no longer sees the messages above. ");
  #thought = new MarkdownView(element("div", { className: "thought markdown" }));
  #thoughtBox = element("details", {}, element("summary", {}, "Thoughts"), this.#thought.node);
  #text = new MarkdownView(element("div", { className: "text markdown" }));
  #progress = element("p", { className: "progress aside" });
  #ending = element("p", { className: "ending" });
  #unsent = element("p", { className: "unsent aside" }, "This question got no answer, so the model no longer sees it.");
  #speed = element("span", { className: "speed aside" });

  constructor(chat, turn) {
    this.#chat = chat;
    const action = (label, className, act) => button(label, className, () => act(chat, this.#turn));
    const copy = () => copyWithFeedback(this.#buttons.copy, chosenAnswer(this.#turn).text.trim());
    this.#buttons = {
      less: action("Leave out older messages", "less primary", retryWithLess),
      fresh: action("Ask in a new chat", "fresh", askInNewChat),
      copy: button("Copy", "copy quiet", copy),
      retry: action("Retry", "retry quiet", retry),
      edit: action("Edit", "edit quiet", edit),
      next: action("", "next quiet", showNextAnswer),
    };
    this.#divider.append(action("Undo", "undo quiet", sendAllAgain));
    const pictures = turn.pictures.map((picture) => pictureElement(chat, picture));
    const question = element("div", { className: "text", dir: "auto" }, turn.text);
    const footer = element("div", { className: "actions" }, ...Object.values(this.#buttons), this.#speed);
    const answer = [this.#thoughtBox, this.#text.node, this.#progress, this.#ending, this.#unsent, footer];
    this.node = element(
      "article",
      {},
      this.#divider,
      element("div", { className: "user" }, heading("You"), ...pictures, question),
      element("div", { className: "assistant" }, heading("Answer"), ...answer),
    );
  }

  draw(turn, { isLast, isFirstSent }) {
    this.#turn = turn;
    const answer = chosenAnswer(turn);
    const progress = this.#progressOf(turn, answer);
    const growing = progress !== "";
    this.#thought.show(answer.thought, growing);
    this.#text.show(answer.text, growing);
    update(this.#divider, { hidden: !isFirstSent });
    update(this.#thoughtBox, { hidden: !answer.thought.trim() });
    update(this.#progress, { textContent: progress });
    update(this.#ending, { textContent: growing ? "" : endingText(answer), className: `ending ${answer.ending}` });
    update(this.#unsent, { hidden: isLast || growing || isAnswered(turn) });
    update(this.#speed, { textContent: growing || !(answer.text || answer.thought) ? "" : speedText(answer) });

    const mayAsk = isLast && !growing && !runOf(this.#chat);
    const { less, fresh, copy, retry, edit, next } = this.#buttons;
    update(less, { hidden: !(mayAsk && isTooMuch(answer)) });
    update(fresh, { hidden: less.hidden });
    update(copy, { hidden: growing || !isAnswered(turn) });
    update(retry, { hidden: !mayAsk });
    update(edit, { hidden: !mayAsk || turn.answers.some(({ text }) => text) });
    const count = turn.answers.length;
    update(next, { hidden: growing || count < 2, textContent: `Answer ${turn.chosen + 1} of ${count}` });
  }

  /** Empty once the answer has ended. */
  #progressOf(turn, answer) {
    const run = runOf(this.#chat);
    if (run?.turn.id === turn.id) return progressText(answer, run);
    return isAnsweredElsewhere(turn.id) ? "Being written in another tab…" : "";
  }
}
