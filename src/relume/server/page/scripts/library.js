// All the chats, and how they outlast the page and follow other tabs.

import { abandonAnswers, isAnsweredHere, stopAnswer } from "./answering.js";
import { Conversation } from "./conversation.js";
import { readChats } from "./database.js";
import { redraw } from "./redraw.js";
import { recall, remember } from "./tab-storage.js";
import { hearTabs, tellTabs } from "./tabs.js";

const chats = new Map();
let accessError = null; // of the last attempt to read or delete

export const findChat = (id) => chats.get(id);

/** The latest first. */
export function listChats() {
  const kept = [...chats.values()].filter((chat) => !chat.isBlank);
  return kept.sort((first, second) => second.fields.updated - first.fields.updated);
}

export function addChat(fields) {
  const chat = new Conversation(fields);
  chats.set(chat.id, chat);
  return chat;
}

export function storageError() {
  return listChats().find((chat) => chat.storageError)?.storageError ?? accessError;
}

/** Reads each chat's fields. Its turns wait until it is opened. */
export async function loadLibrary() {
  await attempt(async () => (await readChats()).forEach(addChat));
  for (const unsaved of recall("unsaved") ?? []) {
    (findChat(unsaved.fields.id) ?? addChat(unsaved.fields)).restore(unsaved);
  }
  remember("unsaved", []);
  // The database may not finish a write once the page is going, but the tab's storage writes at once.
  addEventListener("pagehide", () => {
    abandonAnswers();
    remember("unsaved", [...chats.values()].flatMap((chat) => chat.unsavedText() ?? []));
  });
}

export const loadChat = (chat) => attempt(() => chat.load(isAnsweredHere));

export async function deleteChat(chat) {
  await attempt(() => chat.erase());
  if (chat.deleted) tellTabs("deleted", chat.id);
  forget(chat);
  for (const other of chats.values()) {
    if (other.storageError) other.save(); // there may be room now
  }
}

function forget(chat) {
  chat.deleted = true;
  stopAnswer(chat);
  chats.delete(chat.id);
  dispatchEvent(new Event("chatdeleted"));
  redraw();
}

async function attempt(access) {
  accessError = await access().then(() => null, (error) => error);
}

hearTabs("changed", (id) => loadChat(findChat(id) ?? addChat({ id })));
hearTabs("deleted", (id) => chats.has(id) && forget(findChat(id)));

addEventListener("beforeunload", (event) => {
  if (listChats().some((chat) => chat.storageError)) event.preventDefault();
});
