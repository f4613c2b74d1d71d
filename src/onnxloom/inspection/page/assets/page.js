
// The header, the tabs and the keys; and what the page opens on.

const [search, side] = ["search", "side"].map(byId);
const tabs = new Map();

function showTab(title) {
  for (const [name, tab] of tabs) {
    if (name === title && !tab.section.firstChild) tab.section.append(...drawBlocks(data.tabs[name]));
    tab.section.hidden = name !== title;
  }
  press(tabs.get(title).button);
}

// A box is found by its own names. Its readers are links away.
function searchable(box) {
  const stored = box.inputs.filter((input) => !input.source);
  const names = [...box.outputs, ...stored].map((row) => row.name);
  return (box.text ??= [box.title, box.name, box.warning, ...names].join("\n").toLowerCase());
}

function goToMatch(step) {
  const { matches } = state;
  const index = step ? (matches.indexOf(state.selected) + step + matches.length) % matches.length : 0;
  byId("found").textContent = matches.length ? `${index + 1} of ${matches.length}` : search.value && "no match";
  if (matches.length) goTo(matches[index]);
  else highlight();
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

on(search, "input", () => {
  const query = search.value.trim().toLowerCase();
  state.matches = query ? inOrder.filter((box) => searchable(box).includes(query)) : [];
  goToMatch(0);
});
on(search, "keydown", (event) => {
  if (event.key === "Enter") goToMatch(event.shiftKey ? -1 : 1);
  if (event.key !== "Escape" || !state.selected) return;
  event.preventDefault();
  shownAs(state.selected).element.focus({ preventScroll: true });
});

const KEYS = new Map(Object.entries({
  "/": () => (search.focus(), search.select()),
  "+": () => zoomStep(1.25),
  "=": () => zoomStep(1.25),
  "-": () => zoomStep(0.8),
  0: fit,
  Escape: () => select(null),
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
  const tab = { section: element("section"), button: button(title, () => showTab(title)) };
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
state.overlay = overlays.includes(data.opening.tab) ? data.opening.tab : overlays[0];
for (const title of overlays.length ? [...overlays, "Types only"] : []) {
  const chooser = button(title, () => ((state.overlay = title), press(chooser), draw(state.selected)));
  chooser.setAttribute("aria-pressed", title === state.overlay);
  byId("overlays").append(chooser);
}

draw();
if (data.opening.target) follow(data.opening.target);
if (fittingZoom() > (state.selected ? 0.7 : 0.55)) fit();
else if (state.selected) moveTo(state.selected.head);
else {
  // A decoder's first row is dozens of inputs, far from everything else.
  const isWide = drawing.offsetWidth > 3 * canvas.clientWidth;
  const top = (isWide && inOrder.find((box) => box.kind === "module" && !box.open)) ||
    rootBody.boxes.toSorted((a, b) => a.element.offsetTop - b.element.offsetTop)[0];
  moveTo(top.head, [middleOf(canvas)[0], canvas.offsetTop + 3 * MARGIN]);
  if (drawing.offsetWidth < canvas.clientWidth) panBy(middleOf(canvas)[0] - middleOf(drawing)[0], 0);
}
