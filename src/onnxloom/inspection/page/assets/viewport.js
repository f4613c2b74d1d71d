
// Pans and zooms the drawing.

const [canvas, drawing] = ["canvas", "drawing"].map(byId);
const view = { x: 0, y: 0, zoom: 1 };
const MARGIN = 24;

function panBy(dx, dy) {
  // Some of the drawing always stays in sight.
  const within = (value, size, room) => clamp(value, Math.min(MARGIN, room / 2) - size * view.zoom, room - MARGIN);
  view.x = within(view.x + dx, drawing.offsetWidth, canvas.clientWidth);
  view.y = within(view.y + dy, drawing.offsetHeight, canvas.clientHeight);
  drawing.style.transform = `translate(${Math.round(view.x)}px, ${Math.round(view.y)}px) scale(${view.zoom})`;
  drawing.style.setProperty("--zoom", view.zoom);
  pinTitles();
}

function middleOf(part) {
  const { left, top, width, height } = part.getBoundingClientRect();
  return [left + width / 2, top + height / 2];
}

function isInView(part) {
  const [[x, y], frame] = [middleOf(part), canvas.getBoundingClientRect()];
  // The titles of the boxes around it may lie over it.
  const cover = part.parentElement.box?.holder?.head.getBoundingClientRect().bottom ?? 0;
  const top = Math.max(cover, frame.top + (part.matches(".pinned") ? 0 : MARGIN));
  return x > frame.left && x < frame.right && y > top && y < frame.bottom - MARGIN;
}

function moveTo(part, [x, y] = middleOf(canvas)) {
  unpin(part);
  const [fromX, fromY] = middleOf(part);
  panBy(x - fromX, y - fromY);
}

function fittingZoom() {
  const room = [canvas.clientWidth / drawing.offsetWidth, canvas.clientHeight / drawing.offsetHeight];
  return Math.min(1, 0.94 * Math.min(...room));
}

// The point (x, y) of the window stays where it is.
function zoomBy(factor, [x, y]) {
  const [frame, before] = [canvas.getBoundingClientRect(), view.zoom];
  view.zoom = clamp(before * factor, Math.min(before, fittingZoom(), 0.2), 2.5);
  const growth = view.zoom / before - 1;
  panBy((view.x + frame.left - x) * growth, (view.y + frame.top - y) * growth);
}

function fit() {
  view.zoom = fittingZoom();
  panBy(0, 0);
  moveTo(drawing);
}

// Calls `move` with each step of a drag that starts on `target`. A press that hardly moves stays a click.
function onDrag(target, move) {
  let last = null;
  on(target, "pointerdown", (event) => (last = event.button === 0 ? event : null));
  on(target, "pointermove", (event) => {
    if (!last || !event.buttons || event.pointerId !== last.pointerId) return;
    const [dx, dy] = [event.clientX - last.clientX, event.clientY - last.clientY];
    if (!target.hasPointerCapture(event.pointerId) && Math.hypot(dx, dy) < 4) return;
    target.setPointerCapture(event.pointerId);
    last = event;
    move(dx, dy);
  });
  on(window, "pointerup", () => (last = null));
}

onDrag(canvas, panBy);
on(canvas, "wheel", (event) => {
  event.preventDefault();
  const [dx, dy] = [event.deltaX, event.deltaY].map((delta) => delta * (event.deltaMode ? 20 : 1));
  if (event.ctrlKey || event.metaKey) zoomBy(Math.exp(-clamp(dy, -30, 30) / 130), [event.clientX, event.clientY]);
  else if (event.shiftKey && !dx) panBy(-dy, 0);
  else panBy(-dx, -dy);
}, { passive: false });
