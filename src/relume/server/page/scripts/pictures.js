// Pictures: from a file into a chat's draft, and from a chat onto the page.

import { element } from "./dom.js";

// Base64 adds a third, and the server takes a request of 32 MiB.
const MAX_MEBIBYTES = 23;

/** Throws an error that is worded for the user. */
export async function attachPicture(chat, file) {
  if (file.size > MAX_MEBIBYTES * 2 ** 20) {
    throw new Error(`${file.name} is over ${MAX_MEBIBYTES} MiB, too large to send.`);
  }
  let url;
  try {
    url = await dataUrlOf(file);
    await new Promise((onload, onerror) => element("img", { onload, onerror, src: url }));
  } catch {
    throw new Error(`${file.name} cannot be read as a picture.`);
  }
  chat.change({ draftPictures: [...chat.fields.draftPictures, { id: chat.addPicture(url), name: file.name }] });
}

export function pictureElement(chat, { id, name }) {
  const image = element("img", { alt: name });
  chat.pictureUrl(id).then((url) => {
    if (url) image.src = url;
    else image.replaceWith(element("p", { className: "aside lost" }, `${name} was not kept, and is not sent.`));
  });
  return image;
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}
