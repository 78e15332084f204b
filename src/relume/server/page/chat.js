// Joins the parts of the page. Some modules hold state and ask for a redraw; the views then make the page match it.

import { drawChatList } from "./scripts/chat-list.js";
import { drawComposer, focusComposer } from "./scripts/composer.js";
import { byId } from "./scripts/dom.js";
import { drawLog } from "./scripts/log.js";
import { refreshModels } from "./scripts/models.js";
import { currentChat, openFirstChat, openNewChat } from "./scripts/navigation.js";
import { drawNotices } from "./scripts/notices.js";
import { onRedraw } from "./scripts/redraw.js";
import { drawSettings } from "./scripts/settings.js";

onRedraw(() => {
  if (!currentChat) return;
  for (const draw of [drawChatList, drawSettings, drawNotices, drawComposer, drawLog]) draw(currentChat);
});

await openFirstChat();
focusComposer();
refreshModels();

byId("new-chat").addEventListener("click", () => {
  openNewChat();
  focusComposer();
});
// The server may have been restarted with other models meanwhile.
addEventListener("focus", refreshModels);
addEventListener("online", refreshModels);
// A page that Back has thawed missed what other tabs did, and has lost its streams.
addEventListener("pageshow", (event) => event.persisted && location.reload());
