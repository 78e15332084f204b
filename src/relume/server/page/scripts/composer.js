// The message box: the draft, its pictures, Send and Stop.

import { ask, runOf, stopAnswer } from "./answering.js";
import { arrange, button, byId, element, update } from "./dom.js";
import { modelFor, seesPictures } from "./models.js";
import { currentChat } from "./navigation.js";
import { attachPicture, pictureElement } from "./pictures.js";
import { followEnd } from "./scrolling.js";

const IME_KEY_CODE = 229; // Safari ends a composition before the Enter that ends it, and then only this tells
const touchScreen = matchMedia("(pointer: coarse)");

const [box, attached, files] = ["text", "attached", "files"].map(byId);
let shownChat = null;
let attaching = 0; // files that are still being read

export const focusComposer = () => box.focus();

export function complain(text) {
  update(byId("draft-notice"), { textContent: text });
}

export function drawComposer(chat) {
  if (chat !== shownChat) complain("");
  shownChat = chat;
  const running = Boolean(runOf(chat));
  if (!running && document.activeElement === byId("stop")) focusComposer();
  update(box, { value: chat.fields.draft, disabled: false });
  update(byId("stop"), { hidden: !running });
  update(byId("send"), { ariaDisabled: String(running) }); // a disabled button would drop the focus
  update(byId("attach"), { hidden: !seesPictures(modelFor(chat)) });
  const shown = new Map([...attached.children].map((item) => [item.dataset.id, item]));
  arrange(attached, chat.fields.draftPictures.map((picture) => shown.get(picture.id) ?? attachment(chat, picture)));
}

function attachment(chat, picture) {
  const remove = button("×", "remove", () => {
    chat.remove("pictures", picture.id);
    chat.change({ draftPictures: chat.fields.draftPictures.filter(({ id }) => id !== picture.id) });
    complain("");
    focusComposer();
  });
  remove.ariaLabel = `Remove ${picture.name}`;
  const item = element("li", {}, pictureElement(chat, picture), remove);
  item.dataset.id = picture.id;
  return item;
}

function send() {
  const chat = currentChat;
  focusComposer();
  if (!chat || runOf(chat)) return;
  const { draft, draftPictures } = chat.fields;
  const model = modelFor(chat);
  if (attaching) return complain("A picture is still being read. Send again in a moment.");
  if (draftPictures.length && model && !seesPictures(model)) {
    return complain(`${model.id} cannot see pictures. Remove them, or choose a model that can.`);
  }
  if (!draft.trim() && !draftPictures.length) return;
  complain("");
  ask(chat, draft, draftPictures);
  chat.change({ draft: "", draftPictures: [] });
  followEnd();
}

async function attach(chosen) {
  const chat = currentChat;
  if (!seesPictures(modelFor(chat))) return complain("This model cannot see pictures.");
  const problems = [];
  attaching++;
  for (const file of chosen) await attachPicture(chat, file).catch((error) => problems.push(error.message));
  attaching--;
  complain(problems.join(" "));
}

/** A phone's keyboard has no Shift+Enter, so there Enter starts a line. */
function asksToSend(event) {
  if (event.key !== "Enter" || event.isComposing || event.keyCode === IME_KEY_CODE) return false;
  return event.ctrlKey || event.metaKey || !(event.shiftKey || touchScreen.matches);
}

box.addEventListener("input", () => currentChat.change({ draft: box.value }));
box.addEventListener("keydown", (event) => {
  if (!asksToSend(event)) return;
  event.preventDefault();
  send();
});
box.addEventListener("paste", ({ clipboardData }) => {
  // Office programs put a picture of the copied text beside it.
  if (clipboardData.files.length && !clipboardData.getData("text/plain")) attach([...clipboardData.files]);
});
byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
byId("stop").addEventListener("click", () => stopAnswer(currentChat));
byId("attach").addEventListener("click", () => files.click());
files.addEventListener("change", () => {
  attach([...files.files]);
  files.value = "";
});
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});
