// Values that outlast a reload, but not the tab. A browser may refuse them, and the page then goes on from memory.

export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(`relume.v1.${name}`));
  } catch {
    return null;
  }
}

export function remember(name, value) {
  try {
    sessionStorage.setItem(`relume.v1.${name}`, JSON.stringify(value));
  } catch (error) {
    console.warn(`The browser did not keep "${name}" for this tab`, error);
  }
}
