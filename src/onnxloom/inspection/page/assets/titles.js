
// The title of an open box stays in view, with its button, for as long as any of the box does.

let openBoxes = [];

// Notes where each open box lies in the drawing. Outer ones come first.
function measureOpenBoxes(holders) {
  const origin = drawing.getBoundingClientRect();
  openBoxes = holders.filter((box) => box.open && box.element?.isConnected);
  for (const box of openBoxes) {
    const { left, top } = box.element.getBoundingClientRect();
    // Inside its border.
    const [x, y] = [(left - origin.left) / view.zoom + 1, (top - origin.top) / view.zoom + 1];
    box.pinning = { x, y, height: box.head.offsetHeight, floor: 0, style: "" };
  }
  pinTitles();
}

function pin(box, left, right, down) {
  const style = `${left} ${right} ${down}`;
  if (style === box.pinning.style) return;
  box.pinning.style = style;
  Object.assign(box.head.style, { margin: `0 ${right}px 0 ${left}px`, top: `${down}px` });
  box.head.classList.toggle("pinned", down > 0);
}

function pinTitles() {
  const [left, top, room] = [-view.x, -view.y, canvas.clientWidth].map((length) => length / view.zoom);
  for (const box of openBoxes) {
    const { x, y, height } = box.pinning, spare = box.width - BOX.width;
    // The titles of the boxes around it lie above its own.
    const down = clamp(Math.max(top, box.holder?.pinning.floor ?? top) - y, 0, box.height - height - 2);
    const cut = clamp(left - x, 0, spare);
    box.pinning.floor = y + down + height;
    pin(box, cut, clamp(x + box.width - left - room, 0, spare - cut), down);
  }
}

// A move to a title goes by its own place.
function unpin(head) {
  if (head.parentElement.box?.open) pin(head.parentElement.box, 0, 0, 0);
}
