// The list of chats: beside the chat on a wide screen, and over it on a narrow one.

import { announce, arrange, button, byId, element, update } from "./dom.js";
import { deleteChat, listChats } from "./library.js";
import { asTitle } from "./wording.js";

const [toggle, dialog] = ["show-chats", "confirm-delete"].map(byId);
const items = new WeakMap(); // by chat

export function drawChatList(current) {
  const shown = listChats().map((chat) => {
    if (!items.has(chat)) items.set(chat, makeItem(chat));
    const [link, remove] = items.get(chat).children;
    const title = titleOf(chat);
    update(link, { textContent: title, ariaCurrent: String(chat === current) });
    update(remove, { ariaLabel: `Delete the chat: ${title}` });
    return items.get(chat);
  });
  arrange(byId("chats"), shown);
}

function titleOf({ fields: { title, draft, draftPictures, system } }) {
  return title || `Draft: ${asTitle(draft || draftPictures[0]?.name || system)}`;
}

function makeItem(chat) {
  const link = element("a", { href: `#${chat.id}`, dir: "auto", onclick: close });
  return element("li", {}, link, button("×", "delete quiet", () => confirmDeletion(chat)));
}

function confirmDeletion(chat) {
  byId("delete-question").textContent = `Delete “${titleOf(chat)}”? This cannot be undone.`;
  dialog.returnValue = "";
  dialog.onclose = async () => {
    if (dialog.returnValue !== "delete") return;
    await deleteChat(chat);
    announce("The chat was deleted.");
    (byId("chats").querySelector("a") ?? byId("new-chat")).focus();
  };
  dialog.showModal();
}

function close() {
  if (toggle.ariaExpanded !== "true") return;
  toggle.ariaExpanded = "false";
  toggle.focus();
}

toggle.addEventListener("click", () => (toggle.ariaExpanded = String(toggle.ariaExpanded !== "true")));
byId("new-chat").addEventListener("click", close);
addEventListener("keydown", (event) => event.key === "Escape" && !dialog.open && close());
