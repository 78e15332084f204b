// The stored format: version 1 of the IndexedDB database "relume". A change needs a new version, and a step in
// `upgrade` that carries the old records over.
//
//   chats     {id, title, updated, model, system, draft, draftPictures: [{id, name}], sentFrom}
//   turns     {id, chat, asked, updated, text, pictures: [{id, name}], answers, chosen}
//   pictures  {id, chat, url}
//   an answer {model, text, thought, ending, failure?: {kind, message}, speed?: {tokens, waitSeconds, writingSeconds}}
//
// An ending is "finished", "length", "stopped", "failed" or, until one of those is known, "unfinished".
// Times are milliseconds since 1970. Turns asked before `sentFrom` are no longer sent to the model.
//
// Turns are records of their own so that two tabs can add to one chat, and pictures so that each is written once.

import { openDB } from "../vendor/idb.js";

const VERSION = 1;

let opening = null;

function upgrade(database) {
  database.createObjectStore("chats", { keyPath: "id" });
  for (const name of ["turns", "pictures"]) {
    database.createObjectStore(name, { keyPath: "id" }).createIndex("chat", "chat");
  }
}

async function connect() {
  const forget = () => (opening = null);
  // An open connection would hold up a newer page that wants to upgrade.
  const blocking = (_old, _new, event) => {
    event.target.close();
    forget();
  };
  opening ??= openDB("relume", VERSION, { upgrade, blocking, terminated: forget });
  opening.catch(forget);
  return opening;
}

/** All of `work` is written, or none of it. */
async function write(work) {
  const transaction = (await connect()).transaction(["chats", "turns", "pictures"], "readwrite");
  const [chats, turns, pictures] = ["chats", "turns", "pictures"].map((name) => transaction.objectStore(name));
  const [result] = await Promise.all([work({ chats, turns, pictures }), transaction.done]);
  return result;
}

export async function readChats() {
  return (await connect()).getAll("chats");
}

export async function readTurns(chatId) {
  return (await connect()).getAllFromIndex("turns", "chat", chatId);
}

export async function readFields(chatId) {
  return (await connect()).get("chats", chatId);
}

export async function readPicture(id) {
  return (await connect()).get("pictures", id);
}

/** Of a stored chat's fields only the `changed` are written, since another tab may have changed the others. */
export function writeChat(fields, changed) {
  return write(async ({ chats }) => {
    const stored = (await chats.get(fields.id)) ?? fields;
    await chats.put({ ...stored, ...Object.fromEntries(changed.map((name) => [name, fields[name]])) });
  });
}

/** Writes a turn or picture; without a `record`, removes it. A deleted chat gets nothing, and a later turn stays. */
export function writePart(storeName, id, record) {
  return write(async (stores) => {
    const store = stores[storeName];
    if (!record) return store.delete(id);
    const [chatKey, stored] = await Promise.all([stores.chats.getKey(record.chat), store.get(id)]);
    if (chatKey && !(stored?.updated > record.updated)) await store.put(record);
  });
}

export function eraseChat(id) {
  return write(async ({ chats, turns, pictures }) => {
    await chats.delete(id);
    for (const store of [turns, pictures]) {
      const keys = await store.index("chat").getAllKeys(id);
      await Promise.all(keys.map((key) => store.delete(key)));
    }
  });
}
