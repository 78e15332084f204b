// One chat in memory, kept in step with the database. A change shows at once, and stays marked until it is written.

import * as database from "./database.js";
import { redraw, redrawSoon } from "./redraw.js";
import { tellTabs } from "./tabs.js";

/** crypto.randomUUID is missing on a page that comes over plain HTTP from another machine. */
export const newId = () => [...crypto.getRandomValues(new Uint32Array(3))].map((part) => part.toString(36)).join("");

export const chosenAnswer = (turn) => turn.answers[turn.chosen];

export class Conversation {
  /** What the database last refused, while any change is unsaved because of it. */
  storageError = null;
  deleted = false;

  #records = { turns: new Map(), pictures: new Map() };
  // From a field's name or a record's id to a mark of its latest change, which tells if it changed again while written.
  #unsaved = { fields: new Map(), turns: new Map(), pictures: new Map() };
  #queue = Promise.resolve(); // reads and writes take turns, so that a read never undoes a change
  #saveQueued = false;

  constructor(fields = {}) {
    const blank = { title: "", updated: 0, model: "", system: "", draft: "", draftPictures: [], sentFrom: 0 };
    this.fields = { id: newId(), ...blank, ...fields };
    this.id = this.fields.id;
  }

  get turns() {
    return [...this.#records.turns.values()].sort((first, second) => first.asked - second.asked);
  }

  get isBlank() {
    const { title, system, draft, draftPictures } = this.fields;
    return !(title || system || draft || draftPictures.length);
  }

  change(fields) {
    const changes = { updated: Date.now(), ...fields };
    Object.assign(this.fields, changes);
    for (const name of Object.keys(changes)) this.#mark("fields", name);
    redraw();
  }

  putTurn(turn, updated = Math.max(Date.now(), (turn.updated ?? 0) + 1)) {
    turn.updated = updated;
    this.#records.turns.set(turn.id, turn);
    this.#mark("turns", turn.id);
  }

  /** Returns its id. */
  addPicture(url) {
    const id = newId();
    this.#records.pictures.set(id, { id, chat: this.id, url });
    this.#mark("pictures", id);
    return id;
  }

  remove(storeName, id) {
    this.#records[storeName].delete(id);
    this.#mark(storeName, id);
  }

  /** Undefined if the browser did not keep it. */
  async pictureUrl(id) {
    const picture = this.#records.pictures.get(id) ?? (await database.readPicture(id).catch(() => null));
    return picture?.url;
  }

  /** Takes in what is stored, except where this tab knows better: its own changes, and the turns that `isOwn`. */
  load(isOwn) {
    return this.#enqueue(async () => {
      const [fields, turns] = await Promise.all([database.readFields(this.id), database.readTurns(this.id)]);
      for (const [name, value] of Object.entries(fields ?? {})) {
        if (!this.#unsaved.fields.has(name)) this.fields[name] = value;
      }
      const stored = new Map(turns.map((turn) => [turn.id, turn]));
      for (const id of new Set([...stored.keys(), ...this.#records.turns.keys()])) {
        if (this.#unsaved.turns.has(id) || isOwn(id)) continue;
        if (stored.has(id)) this.#records.turns.set(id, stored.get(id));
        else this.#records.turns.delete(id);
      }
      redraw();
    });
  }

  save() {
    if (this.#saveQueued) return;
    this.#saveQueued = true;
    this.#enqueue(async () => {
      this.#saveQueued = false;
      if (this.deleted) return;
      this.storageError = await this.#writeChanges().then(() => null, (error) => error);
      tellTabs("changed", this.id);
      redrawSoon();
    });
  }

  /** Resolves when the reads and writes asked for so far are over. */
  settled() {
    return this.#queue;
  }

  async erase() {
    await this.#enqueue(async () => {
      await database.eraseChat(this.id);
      this.deleted = true;
    });
  }

  /** The text that is not written yet, as `restore` takes it; or null. */
  unsavedText() {
    const [changed, turnIds] = [[...this.#unsaved.fields.keys()], [...this.#unsaved.turns.keys()]];
    if (!changed.length && !turnIds.length) return null;
    return { fields: this.fields, changed, turns: turnIds.map((id) => [id, this.#records.turns.get(id)]) };
  }

  restore({ fields, changed, turns }) {
    this.change(Object.fromEntries(changed.map((name) => [name, fields[name]])));
    for (const [id, turn] of turns) {
      if (turn) this.putTurn(turn, turn.updated); // another tab may have changed it since
      else this.remove("turns", id);
    }
  }

  #mark(kind, key) {
    this.#unsaved[kind].set(key, Symbol());
    this.save();
  }

  #enqueue(work) {
    const result = this.#queue.then(work);
    this.#queue = result.catch(() => {}); // the caller hears of it
    return result;
  }

  /** Pictures go last, so that one that does not fit keeps no text from being saved. */
  async #writeChanges() {
    const [fields, turns, pictures] = ["fields", "turns", "pictures"].map((kind) => [...this.#unsaved[kind]]);
    if (fields.length) await database.writeChat(this.fields, fields.map(([name]) => name));
    for (const [name, mark] of fields) this.#unmark("fields", name, mark);
    for (const [storeName, marks] of Object.entries({ turns, pictures })) {
      for (const [id, mark] of marks) {
        await database.writePart(storeName, id, this.#records[storeName].get(id));
        this.#unmark(storeName, id, mark);
      }
    }
  }

  #unmark(kind, key, mark) {
    if (this.#unsaved[kind].get(key) === mark) this.#unsaved[kind].delete(key);
  }
}
