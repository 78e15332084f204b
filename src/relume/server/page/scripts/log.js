// The turns of the chat that is shown.

import { copyWithFeedback } from "./clipboard.js";
import { arrange, byId, update } from "./dom.js";
import { followEnd, keepUp, noticeScrolling } from "./scrolling.js";
import { TurnView } from "./turn-view.js";

let shownChat = null;
let views = new Map(); // by the turn's id

export function drawLog(chat) {
  noticeScrolling();
  const { turns } = chat;
  const firstSent = turns.findIndex(({ asked }) => asked >= chat.fields.sentFrom);
  views = new Map(turns.map((turn) => [turn.id, views.get(turn.id) ?? new TurnView(chat, turn)]));
  turns.forEach((turn, index) => {
    const place = { isLast: index === turns.length - 1, isFirstSent: index > 0 && index === firstSent };
    views.get(turn.id).draw(turn, place);
  });
  arrange(byId("log"), [...views.values()].map(({ node }) => node));
  update(byId("welcome"), { hidden: turns.length > 0 });
  if (chat === shownChat) keepUp();
  else followEnd();
  shownChat = chat;
}

byId("log").addEventListener("click", ({ target }) => {
  if (target.matches(".copy-code")) copyWithFeedback(target, target.closest(".code").querySelector("code").textContent);
});
