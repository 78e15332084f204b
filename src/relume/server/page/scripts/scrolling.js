// Keeps the end of the chat in view, until the user scrolls away from it or selects text.

import { byId, update } from "./dom.js";

const SLACK_PIXELS = 2; // positions are fractions, but heights are rounded

const scroller = byId("scroller");
let following = true;
let selecting = false;
let lastTop = 0;

const distanceToEnd = () => scroller.scrollHeight - scroller.clientHeight - scroller.scrollTop;

export function followEnd() {
  [following, selecting] = [true, false];
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  update(byId("latest"), { hidden: true });
}

/** Call it before the chat grows too, since a scroll's event comes only with the next frame. */
export function noticeScrolling() {
  const atEnd = distanceToEnd() <= SLACK_PIXELS;
  if (selecting) following = false;
  else if (atEnd) following = true;
  else if (scroller.scrollTop < lastTop) following = false;
  lastTop = scroller.scrollTop;
  update(byId("latest"), { hidden: following || atEnd });
}

export function keepUp() {
  if (following) followEnd();
}

scroller.addEventListener("scroll", noticeScrolling);
document.addEventListener("selectionchange", () => {
  const { isCollapsed, anchorNode } = getSelection();
  selecting = !isCollapsed && scroller.contains(anchorNode);
});
byId("latest").addEventListener("click", () => {
  followEnd();
  scroller.focus();
});
// Pictures load late, and a phone's keyboard takes room.
const resizes = new ResizeObserver(() => {
  noticeScrolling();
  keepUp();
});
resizes.observe(scroller);
resizes.observe(byId("log"));
