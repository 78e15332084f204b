// Making and changing elements. Text enters the page only as text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function button(label, className, onclick) {
  return element("button", { type: "button", className, onclick }, label);
}

/** Leaves alone what is already so: setting it again would lose a selection or the caret, or be read out again. */
export function update(node, properties) {
  for (const [name, value] of Object.entries(properties)) {
    if (node[name] !== value) node[name] = value;
  }
}

/** Like replaceChildren, but children that stay in order are not moved, so they keep their focus. */
export function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) {
    if (!wanted.has(child)) child.remove();
  }
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/** Has a screen reader say it. */
export function announce(text) {
  byId("announcement").textContent = text;
}
