// What the page says of failures, answers and chats.

const TITLE_CHARACTERS = 80;

const FAILURES = {
  unreachable: () => "The server cannot be reached. Check that Relume is still running.",
  broken: () => "The connection to the server broke before the answer was finished.",
  key: () => "The server did not accept the API key.",
  busy: () => "The server is busy with other requests. Try again in a moment.",
  model: () => "The server no longer has this model. Choose another, and try again.",
  noModel: () => "This server has no model that can chat.",
  context: () => "This chat has grown too long for the model.",
  size: () => "This chat has grown too large for the server.",
  contextAlone: () => "This message, with any system prompt, is too long for the model. Edit it to make it shorter.",
  sizeAlone: () => "This message is too large for the server. Edit it to send less, or smaller pictures.",
  unavailable: (detail) => `The server cannot answer just now. It says: ${detail}`,
  fault: (detail) => `The server could not finish this. It says: ${detail}`,
  refused: (detail) => `The server could not take this message. It says: ${detail}`,
  page: (detail) => `Something went wrong in this page: ${detail}`,
};

const ENDINGS = {
  stopped: "You stopped this answer.",
  length: "Cut off: the answer reached the model's length limit.",
  unfinished: "Cut off: the page was closed or reloaded before the answer was finished.",
};

export const failureText = ({ kind, message }) => FAILURES[kind](message);

/** Nothing for an answer that came to its own end. */
export function endingText(answer) {
  if (answer.ending === "failed") return failureText(answer.failure);
  if (answer.ending === "finished") return answer.text.trim() ? "" : "The model ended without an answer.";
  return ENDINGS[answer.ending];
}

export function progressText(answer, { began, loading, heard }) {
  if (heard) return answer.thought && !answer.text ? "Thinking…" : "Writing…";
  const seconds = Math.floor((performance.now() - began) / 1000);
  const doing = loading ? `Loading ${answer.model}…` : "Reading the chat…";
  return seconds ? `${doing} ${seconds} s` : doing;
}

export function speedText({ model, speed }) {
  if (!speed) return model;
  const { tokens, waitSeconds, writingSeconds } = speed;
  const parts = [model, tokens === 1 ? "1 token" : `${tokens} tokens`];
  // The first token ends the wait. An answer that arrives in one burst has no rate to measure.
  if (tokens > 1 && writingSeconds > 0.05) parts.push(`${((tokens - 1) / writingSeconds).toFixed(1)} tokens/s`);
  return [...parts, `began after ${waitSeconds.toFixed(1)}\u00a0s`].join(" · ");
}

export function asTitle(text) {
  const characters = [...text.trim().replace(/\s+/g, " ").slice(0, 2 * TITLE_CHARACTERS + 1)]; // some take two units
  if (characters.length <= TITLE_CHARACTERS) return characters.join("");
  return `${characters.slice(0, TITLE_CHARACTERS).join("").trimEnd()}…`;
}

export function storageText(error) {
  if (error.name === "QuotaExceededError") {
    return "This browser's storage is full, so the latest changes are not saved. Delete earlier chats to make room.";
  }
  if (error.name === "VersionError") {
    return "The saved chats are from a newer Relume, and are left as they are. What you write here is not saved.";
  }
  return "This browser does not let the page keep chats. What you write here is not saved.";
}
