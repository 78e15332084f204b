// What the buttons under an answer do.

import { answerTurn, answerWithLess, ask } from "./answering.js";
import { complain, focusComposer } from "./composer.js";
import { openNewChat } from "./navigation.js";
import { redraw } from "./redraw.js";
import { followEnd } from "./scrolling.js";

export function retry(chat, turn) {
  answerTurn(chat, turn);
  returnToComposer();
}

export function retryWithLess(chat, turn) {
  answerWithLess(chat, turn);
  returnToComposer();
}

export function sendAllAgain(chat) {
  chat.change({ sentFrom: 0 });
  focusComposer();
}

export async function askInNewChat(chat, turn) {
  const fresh = openNewChat({ system: chat.fields.system });
  returnToComposer();
  const pictures = [];
  for (const { id, name } of turn.pictures) pictures.push({ id: fresh.addPicture(await chat.pictureUrl(id)), name });
  ask(fresh, turn.text, pictures);
}

/** Moves a question that got no answer back into the message box. */
export function edit(chat, turn) {
  if (chat.fields.draft.trim() || chat.fields.draftPictures.length) {
    complain("The message box already holds a draft. Send or clear it first.");
  } else {
    chat.remove("turns", turn.id);
    const title = chat.turns.length ? chat.fields.title : "";
    chat.change({ draft: turn.text, draftPictures: turn.pictures, title });
  }
  returnToComposer();
}

export function showNextAnswer(chat, turn) {
  turn.chosen = (turn.chosen + 1) % turn.answers.length;
  chat.putTurn(turn);
  redraw();
}

/** The button that had the focus is about to go. */
function returnToComposer() {
  focusComposer();
  followEnd();
}
