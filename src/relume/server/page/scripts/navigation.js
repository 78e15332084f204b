// Which chat is shown. Its id is in the address, so reload, Back and Forward return to it.

import { addChat, findChat, listChats, loadChat, loadLibrary } from "./library.js";
import { redraw } from "./redraw.js";

export let currentChat = null;

export async function openFirstChat() {
  await loadLibrary();
  await openAddressedChat();
  addEventListener("hashchange", openAddressedChat);
  addEventListener("chatdeleted", () => currentChat.deleted && show(successor(), "replaceState"));
}

/** A blank chat is new enough. */
export function openNewChat(fields = {}) {
  if (!currentChat.isBlank) show(successor(), "pushState");
  if (Object.keys(fields).length) currentChat.change(fields);
  return currentChat;
}

const successor = () => addChat({ model: currentChat.fields.model });

async function openAddressedChat() {
  const { hash } = location;
  const latest = listChats()[0];
  const chat = (hash ? findChat(hash.slice(1)) : latest) ?? addChat({ model: latest?.fields.model ?? "" });
  await loadChat(chat);
  if (hash === location.hash) show(chat, "replaceState");
}

function show(chat, historyMethod) {
  currentChat = chat;
  history[historyMethod](null, "", `#${chat.id}`);
  redraw();
}
