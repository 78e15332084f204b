// What a Copy button does.

import { announce } from "./dom.js";

const FEEDBACK_MILLISECONDS = 2000;

export async function copyWithFeedback(button, text) {
  const copied = await copy(text);
  button.textContent = copied ? "Copied" : "Not copied";
  announce(copied ? "Copied." : "The browser did not let the page copy.");
  setTimeout(() => (button.textContent = "Copy"), FEEDBACK_MILLISECONDS);
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page that comes over plain HTTP from another machine has only the older way.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const copied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    return copied;
  }
}
