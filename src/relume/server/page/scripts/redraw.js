// How state asks to be shown, without knowing the views.

let draw = () => {};
let scheduled = false;

export function onRedraw(callback) {
  draw = callback;
}

export function redraw() {
  draw();
}

/** For changes that may come faster than the screen shows them. */
export function redrawSoon() {
  if (scheduled) return;
  scheduled = true;
  requestAnimationFrame(() => {
    scheduled = false;
    draw();
  });
}
