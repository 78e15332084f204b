// A chat's model and system prompt.

import { arrange, byId, element, update } from "./dom.js";
import { modelFor, models } from "./models.js";
import { currentChat } from "./navigation.js";

const [picker, system] = ["model", "system"].map(byId);

export function drawSettings(chat) {
  const shown = new Map([...picker.options].map((option) => [option.value, option]));
  const options = models.map(({ id, loaded }) => {
    const option = shown.get(id) ?? element("option", { value: id });
    update(option, { textContent: loaded ? id : `${id} (not loaded)` });
    return option;
  });
  arrange(picker, options);
  update(picker, { hidden: !models.length, value: modelFor(chat)?.id ?? "" });
  update(system, { value: chat.fields.system });
  update(byId("system-preview"), { textContent: chat.fields.system.trim() && `: ${chat.fields.system}` });
}

picker.addEventListener("change", () => currentChat.change({ model: picker.value }));
system.addEventListener("input", () => currentChat?.change({ system: system.value }));
