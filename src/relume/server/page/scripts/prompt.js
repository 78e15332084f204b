// What of a chat the model is sent.

import { chosenAnswer } from "./conversation.js";

export const isAnswered = (turn) => chosenAnswer(turn).text.trim() !== "";

/** The turns sent before `turn`. One without an answer is left out: many templates refuse two questions in a row. */
export function turnsBefore(chat, turn) {
  return chat.turns.filter((each) => each.asked >= chat.fields.sentFrom && each.asked < turn.asked && isAnswered(each));
}

export async function messagesFor(chat, turn, withPictures) {
  const { system } = chat.fields;
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  for (const earlier of turnsBefore(chat, turn)) {
    messages.push(await question(chat, earlier, withPictures));
    messages.push({ role: "assistant", content: chosenAnswer(earlier).text });
  }
  return [...messages, await question(chat, turn, withPictures)];
}

async function question(chat, { text, pictures }, withPictures) {
  const urls = withPictures ? await Promise.all(pictures.map(({ id }) => chat.pictureUrl(id))) : [];
  const parts = urls.filter(Boolean).map((url) => ({ type: "image_url", image_url: { url } }));
  if (!parts.length) return { role: "user", content: text.trim() ? text : "(A picture that you cannot see.)" };
  return { role: "user", content: text ? [...parts, { type: "text", text }] : parts };
}
