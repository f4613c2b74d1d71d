
// The header, the tabs, the search and the keys; and what the page opens on.

const side = byId("side");
const tabs = new Map();

function showTab(title) {
  state.tab = title;
  for (const [name, tab] of tabs) {
    if (name === title && !tab.section.firstChild) tab.section.append(...drawBlocks(data.tabs[name]));
    tab.section.hidden = name !== title;
  }
  press(tabs.get(title).button);
}

function showOverlay(overlay, turn) {
  if (overlay === state.overlay && turn === state.turn && drawing.firstChild) return;
  Object.assign(state, { overlay, turn });
  if (overlays.length) press(byId("overlays").children[overlays.indexOf(overlay)]);
  byId("turns").hidden = overlay !== "Trace" || !data.turns[0].label;
  if (!byId("turns").hidden) press(byId("turns").children[turn]);
  draw(state.selected);
}

// A finding in a loop is shown in its own turn.
function showFinding(target) {
  const isThere = (turn) => turn?.target?.[0] === target[0];
  const turn = data.turns.findIndex(isThere);
  if (state.tab === "Trace" && turn >= 0 && !isThere(data.turns[state.turn])) showOverlay("Trace", turn);
  follow(target);
  record();
}

function record(gesture) {
  const { tab, overlay, turn, selected, within, row } = state;
  remember({ tab, overlay, turn, target: selected && [selected.number, ...within], row: row?.number ?? null }, gesture);
}

function restore({ tab, overlay, turn, target, row }) {
  const isFirst = !drawing.firstChild;
  showTab(tab);
  showOverlay(overlay, turn);
  if (target) follow(target);
  else select(null);
  markRow(reportRows[row]);
  if (isFirst) frameOpening();
}

function frameOpening() {
  if (fittingZoom() > (state.selected ? 0.7 : 0.55)) return fit();
  if (state.selected) return moveTo(state.selected.head);
  // A decoder starts with dozens of inputs and small modules, far from its layers.
  const folded = holders.filter((box) => box.kind === "module" && !box.open && shownAs(box) === box);
  const largest = Math.max(...folded.map((box) => box.count));
  const isWide = drawing.offsetWidth > 3 * canvas.clientWidth;
  const top = (isWide && folded.find((box) => box.count > largest / 2)) ||
    rootBody.boxes.toSorted((a, b) => a.element.offsetTop - b.element.offsetTop)[0];
  moveTo(top.head, [middleOf(canvas)[0], canvas.offsetTop + 3 * MARGIN]);
  if (drawing.offsetWidth < canvas.clientWidth) panBy(middleOf(canvas)[0] - middleOf(drawing)[0], 0);
}

// A box is found by its own names, and by those of the stored values that it reads. Its readers are links away.
function searchable(box) {
  const stored = box.inputs.filter((input) => !input.source);
  const names = [...box.outputs, ...stored].flatMap((row) => [row.name, row.constant]);
  return { box, names: [box.title, box.name, box.warning, ...names].filter(Boolean) };
}

function showMatch(match) {
  if (match?.isRow) return chooseRow(match), record("search");
  markRow(null);
  if (match) goTo(match.box);
  else highlight();
  record("search");
}

function zoomStep(factor) {
  const head = state.selected && shownAs(state.selected).head;
  zoomBy(factor, middleOf(head && isInView(head) ? head : canvas));
}

function resizable(grip, keys, resize) {
  onDrag(grip, resize);
  // A grip is too thin for the pointer to stay on it until the drag is recognised.
  on(grip, "pointerdown", (event) => grip.setPointerCapture(event.pointerId));
  on(grip, "keydown", (event) => {
    if (!keys.includes(event.key) || hasModifier(event)) return;
    event.preventDefault();
    const step = event.key === keys[0] ? -40 : 40;
    resize(step, step);
  });
}

resizable(byId("width-grip"), ["ArrowLeft", "ArrowRight"], (dx) => {
  const before = side.offsetWidth;
  side.style.width = `${clamp(before - dx, 260, innerWidth - 120)}px`;
  panBy((before - side.offsetWidth) / 2, 0);
});
resizable(byId("height-grip"), ["ArrowUp", "ArrowDown"], (_, dy) => {
  details.style.cssText = `flex:none;height:${clamp(details.offsetHeight - dy, 60, side.offsetHeight - 80)}px`;
  side.classList.add("sized");
});

const tables = Object.entries(data.tabs).flatMap(([tab, blocks]) => blocks.filter((block) => block.rows).map((table) => rowsOf(table, tab)));
const userRows = tables.flat().filter((row) => row.isRow);
const searchables = [...userRows, ...inOrder.map(searchable)];
if (userRows.length) search.input.placeholder = search.input.ariaLabel = "Search rows, nodes and values";
searchAmong(() => searchables, showMatch, (typed) =>
  (userRows.length ? `${typed} is not here: only rows with a finding are listed.` : "no match"));
on(search.input, "keydown", (event) => {
  if (event.key !== "Escape" || !state.selected) return;
  event.preventDefault();
  shownAs(state.selected).element.focus({ preventScroll: true });
});

const KEYS = new Map(Object.entries({
  "+": () => zoomStep(1.25),
  "=": () => zoomStep(1.25),
  "-": () => zoomStep(0.8),
  0: fit,
  Escape: () => (select(null), record()),
}));
on(document, "keydown", (event) => {
  if (event.target.matches("input") || hasModifier(event) || !KEYS.has(event.key)) return;
  event.preventDefault();
  KEYS.get(event.key)();
});
for (const [id, key] of [["zoom-in", "+"], ["zoom-out", "-"], ["zoom-fit", "0"]]) on(byId(id), "click", KEYS.get(key));
byId("fold").hidden = !holders.length;
on(byId("fold"), "click", () => fold(holders, !holders.every((box) => box.open), state.selected ?? holders[0]));

for (const title of Object.keys(data.tabs)) {
  const tab = { section: element("section"), button: button(title, () => (showTab(title), record("tabs"))) };
  tab.section.ariaLabel = title;
  tabs.set(title, tab);
  byId("reports").append(tab.section);
  byId("tabs").append(tab.button);
}
side.classList.toggle("narrow", tabs.size === 1);
showTab(data.opening.tab);
// The panel starts wide enough for its first tables, if that leaves room for the graph.
const { scrollWidth, clientWidth } = tabs.get(data.opening.tab).section;
if (scrollWidth > clientWidth) side.style.width = `${Math.min(side.offsetWidth + scrollWidth - clientWidth + 18, 0.58 * innerWidth)}px`;

const overlays = [...tabs.keys()].filter((title) => inOrder.some((box) => box.lines[title]));
if (overlays.length) overlays.push("Types only");
for (const title of overlays) byId("overlays").append(button(title, () => (showOverlay(title, state.turn), record("overlays"))));
data.turns.forEach(({ label, target }, turn) => {
  byId("turns").append(button(label, () => (showOverlay("Trace", turn), target && follow(target), record())));
});

const { tab: firstTab, target: firstTarget } = data.opening;
const firstOverlay = overlays.includes(firstTab) ? firstTab : overlays[0] ?? null;
keepState({ tab: firstTab, overlay: firstOverlay, turn: 0, target: firstTarget, row: null }, restore);
