// What stands above the message box: trouble with the server or the storage, and the form for the key.

import { hasKey, setKey } from "./api.js";
import { focusComposer } from "./composer.js";
import { byId, update } from "./dom.js";
import { storageError } from "./library.js";
import { modelFor, refreshModels, seesPictures, serverFailure } from "./models.js";
import { failureText, storageText } from "./wording.js";

const [keyForm, keyInput] = ["key-form", "key"].map(byId);

export function drawNotices(chat) {
  const unsaved = storageError();
  update(byId("server-notice"), { textContent: serverText() });
  update(byId("storage-notice"), { textContent: unsaved ? storageText(unsaved) : "" });
  update(byId("model-note"), { textContent: modelText(chat) });

  const needsKey = serverFailure?.kind === "key";
  if (needsKey === keyForm.hidden) {
    keyForm.hidden = !needsKey;
    if (!needsKey) focusComposer();
    else if (!chat.fields.draft) keyInput.focus(); // but not from under someone who is typing
  }
}

function serverText() {
  if (!serverFailure) return "";
  if (serverFailure.kind !== "key") return failureText(serverFailure);
  if (hasKey()) return "That API key is not the server's. Check it, and enter it again.";
  return "This server needs its API key. The page forgets it when you close the tab.";
}

function modelText(chat) {
  const model = modelFor(chat);
  if (!model) return "";
  const { model: chosen, sentFrom } = chat.fields;
  const notes = [];
  if (chat.turns.length && chosen && chosen !== model.id) {
    notes.push(`The server no longer has ${chosen}, so ${model.id} will answer.`);
  }
  if (!seesPictures(model) && chat.turns.some(({ asked, pictures }) => asked >= sentFrom && pictures.length)) {
    notes.push(`${model.id} cannot see pictures, so it gets only the text of this chat.`);
  }
  return notes.join(" ");
}

keyForm.addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(keyInput.value.trim());
  keyInput.value = "";
  refreshModels();
});
