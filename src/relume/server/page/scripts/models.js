// The server's chat models, as last heard.

import { listModels } from "./api.js";
import { redraw } from "./redraw.js";

const RETRY_MILLISECONDS = 3000;
const TIMEOUT_MILLISECONDS = 20000;

export let models = [];
/** Why the server cannot be used now, or null. */
export let serverFailure = null;

let latestRefresh;
let retryTimer;

export async function refreshModels() {
  const refresh = (latestRefresh = listModels(AbortSignal.timeout(TIMEOUT_MILLISECONDS)));
  const [listed, failure] = await refresh.then(
    (cards) => [cards.filter((card) => card.capabilities.includes("chat")), null],
    (error) => [models, error],
  );
  if (refresh !== latestRefresh && (failure || models.length)) return; // the later one knows better
  models = listed;
  serverFailure = failure ?? (models.length ? null : { kind: "noModel" });
  clearTimeout(retryTimer);
  if (serverFailure && serverFailure.kind !== "key") retryTimer = setTimeout(refreshModels, RETRY_MILLISECONDS);
  redraw();
}

/** The chat's own model while the server has it, or else the one that can answer soonest. */
export function modelFor(chat) {
  return models.find(({ id }) => id === chat.fields.model) ?? models.find(({ loaded }) => loaded) ?? models[0];
}

export const seesPictures = (model) => Boolean(model?.capabilities.includes("vision"));
