// The page is one function of its state. Whatever changes that state calls `redraw`.

let draw = () => {};
let isDue = false;

export function drawWith(painter) {
  draw = painter;
  redraw();
}

export function redraw() {
  if (isDue) return;
  isDue = true;
  queueMicrotask(() => {
    isDue = false;
    draw();
  });
}
