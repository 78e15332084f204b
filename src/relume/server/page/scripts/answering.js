// Getting answers from the server. A chat has one under way at most, and it goes on while another chat is shown.

import { Failure, streamChat } from "./api.js";
import { chosenAnswer, newId } from "./conversation.js";
import { announce } from "./dom.js";
import { modelFor, models, refreshModels, seesPictures, serverFailure } from "./models.js";
import { messagesFor, turnsBefore } from "./prompt.js";
import { redraw, redrawSoon } from "./redraw.js";
import { hearTabs, tellTabs } from "./tabs.js";
import { asTitle, endingText } from "./wording.js";

const SAVE_MILLISECONDS = 500;
const LOAD_POLL_MILLISECONDS = 1000;
const ENDINGS = { stop: "finished", length: "length" };

const runs = new Map(); // by chat: {turn, controller, began, loading, heard, leaving}
const answeredElsewhere = new Set(); // ids of turns

export const runOf = (chat) => runs.get(chat);
export const stopAnswer = (chat) => runs.get(chat)?.controller.abort();
export const isAnsweredHere = (turnId) => [...runs.values()].some(({ turn }) => turn.id === turnId);
export const isAnsweredElsewhere = (turnId) => answeredElsewhere.has(turnId);

/** For a page that is being left. The browser may only freeze it, and it must write nothing old when it thaws. */
export function abandonAnswers() {
  for (const [chat, { turn, controller }] of runs) {
    chat.putTurn(turn);
    tellTabs("answered", turn.id);
    controller.abort();
  }
  runs.clear();
}

export function ask(chat, text, pictures) {
  const asked = Math.max(Date.now(), (chat.turns.at(-1)?.asked ?? 0) + 1); // in order, even if the clock went back
  chat.change({ title: chat.turns.length ? chat.fields.title : asTitle(text.trim() || pictures[0].name) });
  answerTurn(chat, { id: newId(), chat: chat.id, asked, text, pictures, answers: [], chosen: 0 });
}

/** Adds an answer to the turn. Earlier ones stay to be chosen from, unless they are empty. */
export async function answerTurn(chat, turn) {
  if (runs.has(chat)) return;
  const answer = { model: "", text: "", thought: "", ending: "unfinished" };
  turn.answers = [...turn.answers.filter(({ text, thought }) => text || thought), answer];
  turn.chosen = turn.answers.length - 1;
  const run = { turn, controller: new AbortController(), began: performance.now() };
  const saving = setInterval(() => {
    if (runs.has(chat)) chat.putTurn(turn);
    redrawSoon();
  }, SAVE_MILLISECONDS);
  runs.set(chat, run);
  chat.putTurn(turn);
  tellTabs("answering", turn.id);
  announce("Waiting for the answer.");
  redraw();
  try {
    await receive(chat, run, answer);
  } catch (error) {
    if (!runs.has(chat)) return; // abandoned
    if (run.controller.signal.aborted) answer.ending = "stopped";
    else if (!run.leaving) Object.assign(answer, { ending: "failed", failure: describe(error, chat, turn) });
  } finally {
    clearInterval(saving);
  }
  runs.delete(chat);
  chat.putTurn(turn);
  chat.settled().then(() => isAnsweredHere(turn.id) || tellTabs("answered", turn.id));
  announce(`${answer.text} ${endingText(answer)}`);
  redraw();
  refreshModels(); // which are loaded may have changed, or the server be gone
}

/** Leaves out the older half of what is sent, as often as it takes for the rest to fit. */
export async function answerWithLess(chat, turn) {
  if (runs.has(chat)) return;
  do {
    const earlier = turnsBefore(chat, turn);
    chat.change({ sentFrom: (earlier[Math.ceil(earlier.length / 2)] ?? turn).asked });
    await answerTurn(chat, turn);
  } while (isTooMuch(chosenAnswer(turn)));
}

export const isTooMuch = ({ failure }) => ["context", "size"].includes(failure?.kind);

async function receive(chat, run, answer) {
  const { signal } = run.controller;
  await Promise.race([refreshModels(), new Promise((resolve) => signal.addEventListener("abort", resolve))]);
  const model = modelFor(chat);
  if (!model) throw new Failure(serverFailure?.kind ?? "unreachable", serverFailure?.message);
  answer.model = model.id;
  if (!model.loaded) watchLoading(chat, run, model.id);
  chat.change({ model: model.id });

  const messages = await messagesFor(chat, run.turn, seesPictures(model));
  let firstHeard;
  for await (const { choices, usage } of streamChat(model.id, messages, signal)) {
    const now = performance.now();
    firstHeard ??= now;
    Object.assign(run, { heard: true, leaving: false });
    const [choice] = choices;
    answer.thought += choice?.delta.reasoning_content ?? "";
    answer.text += choice?.delta.content ?? "";
    answer.ending = ENDINGS[choice?.finish_reason] ?? answer.ending;
    if (usage) {
      const [waitSeconds, writingSeconds] = [(firstHeard - run.began) / 1000, (now - firstHeard) / 1000];
      answer.speed = { tokens: usage.completion_tokens, waitSeconds, writingSeconds };
    }
    redrawSoon();
  }
  if (answer.ending === "unfinished") throw new Failure("broken");
}

/** The stream is silent both while the model loads and while it reads, so only the list of models tells which. */
async function watchLoading(chat, run, modelId) {
  run.loading = true;
  while (run.loading && runs.get(chat) === run) {
    await new Promise((resolve) => setTimeout(resolve, LOAD_POLL_MILLISECONDS));
    await refreshModels();
    run.loading = !models.some(({ id, loaded }) => id === modelId && loaded);
  }
}

function describe(error, chat, turn) {
  const failure = { kind: error instanceof Failure ? error.kind : "page", message: error.message };
  if (isTooMuch({ failure }) && !turnsBefore(chat, turn).length) failure.kind += "Alone";
  return failure;
}

// A browser breaks the streams of a page that it is about to leave, which is no failure of the server.
addEventListener("beforeunload", () => runs.forEach((run) => (run.leaving = true)));

// In the database, an answer that another tab is writing looks cut off. So the tabs say which they are writing.
hearTabs("answering", (id) => {
  answeredElsewhere.add(id);
  redrawSoon();
});
hearTabs("answered", (id) => {
  answeredElsewhere.delete(id);
  redrawSoon();
});
hearTabs("asking", () => runs.forEach(({ turn }) => tellTabs("answering", turn.id)));
tellTabs("asking");
// A tab that crashed never says that its answer is over.
document.addEventListener("visibilitychange", () => {
  if (document.hidden) return;
  answeredElsewhere.clear();
  tellTabs("asking");
  setTimeout(redrawSoon, SAVE_MILLISECONDS);
});
