
// Draws the boxes, and folds and selects them. A module or a subgraph is a body: boxes inside a box.

const BOX = { width: 252, line: 17, padding: 14, bodyTitle: 24, bodyGap: 10, port: 8 };
// A graph of more nodes starts with its modules folded.
const FEW_NODES = 40;
const boxes = data.boxes;
const rootBody = { boxes: data.root };
const state = { tab: null, overlay: null, turn: 0, selected: null, within: [], row: null };

// Turns numbers into boxes, and gives all of them in running order.
function link(body, holder) {
  body.holder = holder;
  body.boxes = body.boxes.map((number) => boxes[number]);
  return body.boxes.flatMap((box) => {
    Object.assign(box, { body, holder, sources: new Set(), readers: [] });
    for (const part of ["inputs", "outputs", "attributes", "bodies"]) box[part] ??= [];
    const inside = box.bodies.flatMap((inner) => link(inner, box));
    box.count = inside.length + 1;
    box.warningInside = inside.find((inner) => inner.warning)?.warning;
    return [box, ...inside];
  });
}

const inOrder = link(rootBody, null);
boxes.forEach((box, number) => (box.number = number));
const holders = inOrder.filter((box) => box.bodies.length);
const withHolders = (box) => (box ? [box, ...withHolders(box.holder)] : []);

// An edge is drawn in the body that holds both its ends, and through a port of each body that it leaves or enters.
for (const reader of inOrder) {
  for (const input of reader.inputs.filter((row) => row.from != null)) {
    input.source = boxes[input.from];
    input.source.readers.push({ reader, input });
    const [leaving, entering] = [withHolders(input.source), withHolders(reader)];
    const to = entering.findIndex((box) => leaving.some((other) => other.body === box.body));
    const from = leaving.findIndex((box) => box.body === entering[to].body);
    entering[to].sources.add(leaving[from]);
    for (const box of entering.slice(0, to)) box.enters = true;
    for (const box of leaving.slice(0, from)) box.leaves = true;
  }
}
for (const box of holders) {
  box.open = box.kind === "module" && (inOrder.length <= FEW_NODES || box.count > inOrder.length / 2);
}

function drawHead(box) {
  const title = element("div", "title", element("b", "", box.kind === "node" ? box.title : longName(box.title)));
  const prefix = box.holder?.kind === "module" ? `${box.holder.name}/` : "";
  const name = box.kind === "module" ? box.type : box.name.startsWith(prefix) ? box.name.slice(prefix.length) : box.name;
  if (name !== box.title) title.append(element("span", "name", longName(name)));
  if (box.bodies.length) {
    title.append(button(box.open ? "fold" : "unfold", () => fold([box], !box.open, box)));
    title.lastChild.tabIndex = -1;
  }
  const head = element("div", "head", title);
  const shape = box.type.indexOf("[") + 1;
  if (box.kind !== "module") head.append(element("div", "line type", box.type.slice(0, shape), longName(box.type.slice(shape))));
  head.title = `${box.title} ${box.name}\n${box.type}`;
  const given = box.kind === "module" && box.open ? null : box.lines[state.overlay];
  const line = given?.turns ? given.turns[state.turn] : given;
  if (line) head.append(element("div", `line overlay${line.bad ? " bad" : ""}`, line.text));
  if (line?.heat) head.style.background = `color-mix(in srgb, var(--heat) ${65 * line.heat}%, transparent)`;
  const warning = box.warning || (!box.open && box.warningInside);
  if (warning) head.append(element("div", "warning bad", warning));
  return head;
}

function drawBox(box) {
  box.head = drawHead(box);
  const flags = `${box.head.querySelector(".warning") ? " flagged" : ""}${box.open ? " open" : ""}`;
  box.element = element("div", `box ${box.kind}${flags}`, box.head);
  Object.assign(box.element, { box, tabIndex: -1 });
  Object.assign(box, { width: BOX.width, height: BOX.padding + BOX.line * box.head.children.length, paths: [] });
  if (!box.open) return;
  const drawn = box.bodies.map(drawBody);
  const titles = box.bodies.map((body) => (body.title ? [element("h3", "", body.title)] : []));
  box.element.append(element("div", "bodies", ...drawn.map((body, at) => element("div", "body", ...titles[at], body.graph))));
  box.width = Math.max(BOX.width, drawn.reduce((sum, body) => sum + body.width + 3 * BOX.bodyGap, BOX.bodyGap + 2));
  box.height += Math.max(...drawn.map((body) => body.height)) + 2 * BOX.bodyGap + (titles[0].length ? BOX.bodyTitle : BOX.bodyGap);
}

function port(kind, sources) {
  return { kind, sources, width: BOX.port, height: BOX.port, paths: [], element: element("div", "port") };
}

function drawBody(body) {
  body.boxes.forEach(drawBox);
  const entry = body.boxes.some((box) => box.enters) ? [port("entry", [])] : [];
  const leaving = body.boxes.filter((box) => box.leaves);
  const items = [...entry, ...body.boxes, ...(leaving.length ? [port("exit", leaving)] : [])];
  const places = new Map(items.map((item, index) => [item, index]));
  for (const item of items) item.reads = [...item.sources, ...(item.enters ? entry : [])].map((box) => places.get(box));
  const { width, height, corners, edges } = layOut(items);
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  for (const { source, target, path } of edges) {
    const line = svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
    line.setAttribute("d", path);
    items[source].paths.push(line);
    items[target].paths.push(line);
  }
  const graph = element("div", "graph", svg);
  graph.style.cssText = `width:${width}px;height:${height}px`;
  items.forEach((item, index) => {
    const [left, top] = corners[index];
    item.element.style.cssText = `left:${left}px;top:${top}px;width:${item.width}px;height:${item.height}px`;
    graph.append(item.element);
  });
  return { graph, width, height };
}

// The box itself, or the folded one that hides it.
function shownAs(box) {
  return withHolders(box.holder).findLast((holder) => !holder.open) ?? box;
}

// What shows `anchor` stays where it is.
function draw(anchor) {
  const before = anchor && withHolders(anchor).find((box) => box.element?.isConnected);
  const place = before && isInView(before.head) ? middleOf(before.head) : undefined;
  const hadFocus = drawing.contains(document.activeElement);
  drawing.replaceChildren(drawBody(rootBody).graph);
  measureOpenBoxes(holders);
  byId("fold").textContent = holders.every((box) => box.open) ? "Fold all" : "Unfold all";
  highlight();
  if (!anchor) return;
  moveTo(shownAs(anchor).head, place);
  if (hadFocus) shownAs(anchor).element.focus({ preventScroll: true });
}

function highlight() {
  for (const name of ["selected", "lit", "match"]) {
    for (const marked of drawing.querySelectorAll(`.${name}`)) marked.classList.remove(name);
  }
  for (const { box } of search.matches) if (box) shownAs(box).element.classList.add("match");
  const selected = state.selected && shownAs(state.selected);
  selected?.element.classList.add("selected");
  for (const path of selected?.paths ?? []) path.classList.add("lit");
  // Tab stops at one box, and the arrows go on from there.
  for (const stop of drawing.querySelectorAll('.box[tabindex="0"]')) stop.tabIndex = -1;
  if (inOrder.length) (selected ?? inOrder[0]).element.tabIndex = 0;
}

function fold(chosen, open, anchor) {
  for (const box of chosen) box.open = open;
  draw(anchor);
  if (open && chosen.length === 1 && anchor) showInside(anchor);
}

// Under the middle of a wide box's title there may be only wires.
function showInside(box) {
  const inside = box.bodies.flatMap((body) => body.boxes);
  if (!inside.length || inside.some((inner) => isInView(inner.head))) return;
  const top = (inner) => inner.element.getBoundingClientRect().top;
  const first = inside.reduce((highest, inner) => (top(inner) < top(highest) ? inner : highest));
  const [x, y] = middleOf(canvas);
  moveTo(first.head, [x, Math.min(y, middleOf(first.head)[1])]);
}

function reveal(box) {
  const folded = withHolders(box.holder).filter((holder) => !holder.open);
  if (folded.length) fold(folded, true);
  const isLegible = view.zoom >= 0.5;
  if (!isLegible) zoomBy(1 / view.zoom, middleOf(canvas));
  if (folded.length || !isLegible || !isInView(box.head)) moveTo(box.head);
}

function select(box, ...within) {
  Object.assign(state, { selected: box, within });
  highlight();
  showDetails(box, ...within);
}

function goTo(box, ...within) {
  reveal(box);
  select(box, ...within);
}

function neighbour(box, key) {
  if (key === "ArrowUp") return [...box.sources].at(-1) ?? box.holder;
  if (key === "ArrowDown") {
    const next = box.open ? box.bodies[0].boxes[0] : box.body.boxes.find((other) => other.sources.has(box));
    return next ?? withHolders(box.holder).map((holder) => holder.body.boxes.find((b) => b.sources.has(holder))).find(Boolean);
  }
  const shown = inOrder.filter((other) => shownAs(other) === other);
  return { ArrowLeft: shown[shown.indexOf(box) - 1], ArrowRight: shown[shown.indexOf(box) + 1] }[key];
}

on(drawing, "click", (event) => {
  const box = event.target.closest(".head")?.parentElement.box;
  if (!box) return;
  select(box);
  record();
});
on(drawing, "dblclick", (event) => {
  const box = !event.target.closest("button") && event.target.closest(".head")?.parentElement.box;
  if (box?.bodies?.length) fold([box], !box.open, box);
});
on(drawing, "focusin", ({ target }) => {
  if (target.box && target.matches(":focus-visible") && !isInView(target.box.head)) moveTo(target.box.head);
});
on(drawing, "keydown", (event) => {
  const box = event.target.closest(".box")?.box;
  if (!box || hasModifier(event) || !/^(Arrow.*|Enter| )$/.test(event.key)) return;
  event.preventDefault();
  const next = event.key.startsWith("Arrow") ? neighbour(box, event.key) : box;
  if (!next) return;
  if (next === box && box.bodies.length) fold([box], !box.open, box);
  goTo(next);
  record("arrows");
  next.element.focus({ preventScroll: true });
});
