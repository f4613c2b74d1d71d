// Draws the graph and wires up the page. Text from the model is only ever set as textContent.

const BOX = { width: 232, line: 17, padding: 14, bodyTitle: 24, bodyGap: 10 };
const byId = (id) => document.getElementById(id);
const [canvas, drawing, search] = ["canvas", "drawing", "search"].map(byId);
const root = JSON.parse(byId("graph").textContent);

function withHolders(boxes, holder) {
  return boxes.flatMap((box) => {
    box.holder = holder;
    return [box, ...(box.bodies ?? []).flatMap((body) => withHolders(body.boxes, box))];
  });
}

const allBoxes = withHolders(root, null);
const holders = allBoxes.filter((box) => box.bodies?.length);
const overlays = Object.entries({ trace: "Trace", time: "Profile" }).filter(([key]) => allBoxes.some((box) => box[key]));
const hottest = allBoxes.reduce((most, box) => Math.max(most, box.share ?? 0), 0);
const state = { overlay: overlays[0]?.[0], selected: null, matches: [], zoom: 1 };

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function button(label, action) {
  const made = element("button", "", label);
  made.onclick = (event) => (event.stopPropagation(), action(made));
  return made;
}

function press(chosen) {
  for (const other of chosen.parentElement.children) other.setAttribute("aria-pressed", other === chosen);
}

function drawHead(box) {
  const title = element("div", "", element("b", "", box.title), element("span", "name", box.name));
  if (box.bodies?.length) title.prepend(button(box.open ? "fold" : "unfold", () => fold([box], !box.open, box)));
  const head = element("div", "head", title, element("div", "line", box.type));
  head.title = `${box.title} ${box.name}\n${box.type}`;
  if (box[state.overlay]) {
    const bad = state.overlay === "trace" && box.nonFinite;
    head.append(element("div", `line overlay${bad ? " bad" : ""}`, box[state.overlay]));
  }
  if (box.warning) head.append(element("div", "bad", box.warning));
  if (state.overlay === "time" && box.share) {
    head.style.background = `color-mix(in srgb, var(--heat) ${(70 * box.share) / hottest}%, transparent)`;
  }
  return head;
}

function drawBox(box) {
  const head = drawHead(box);
  box.element = element("div", `box ${box.kind}${box.warning ? " flagged" : ""}`, head);
  box.element.tabIndex = 0;
  box.element.onclick = (event) => (event.stopPropagation(), select(box));
  box.element.onkeydown = (event) => event.key === "Enter" && event.target === box.element && select(box);
  Object.assign(box, { width: BOX.width, height: BOX.padding + BOX.line * head.children.length, paths: [] });
  if (!box.open) return;
  const bodies = box.bodies.map((body) => drawGraph(body.boxes));
  const frames = bodies.map((body, index) => element("div", "body", element("h3", "", box.bodies[index].title), body.graph));
  box.element.append(element("div", "bodies", ...frames));
  box.width = bodies.reduce((sum, body) => sum + body.width + 3 * BOX.bodyGap, BOX.bodyGap + 2);
  box.height += Math.max(...bodies.map((body) => body.height)) + BOX.bodyTitle + 2 * BOX.bodyGap;
}

function drawGraph(boxes) {
  boxes.forEach(drawBox);
  const { width, height, corners, edges } = layOut(boxes);
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  for (const { source, target, path } of edges) {
    const line = svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
    line.setAttribute("d", path);
    boxes[source].paths.push(line);
    boxes[target].paths.push(line);
  }
  const graph = element("div", "graph", svg);
  graph.style.cssText = `width:${width}px;height:${height}px`;
  boxes.forEach((box, index) => {
    const [left, top] = corners[index];
    box.element.style.cssText = `left:${left}px;top:${top}px;width:${box.width}px;height:${box.height}px`;
    graph.append(box.element);
  });
  return { graph, width, height };
}

function draw() {
  state.drawn = drawGraph(root);
  drawing.replaceChildren(state.drawn.graph);
  byId("fold").textContent = holders.every((box) => box.open) ? "Fold all" : "Unfold all";
  highlight();
}

function highlight() {
  for (const name of ["selected", "lit", "match"]) {
    for (const marked of drawing.querySelectorAll(`.${name}`)) marked.classList.remove(name);
  }
  for (const box of state.matches) {
    let shown = box;
    while (shown.holder && !shown.element?.isConnected) shown = shown.holder;
    shown.element.classList.add("match");
  }
  state.selected?.element.classList.add("selected");
  for (const path of state.selected?.paths ?? []) path.classList.add("lit");
}

function centre(box) {
  box.element.firstChild.scrollIntoView({ block: "center", inline: "center" });
}

function fold(boxes, open, focus) {
  for (const box of boxes) box.open = open;
  draw();
  if (focus) centre(focus);
}

function reveal(box) {
  const folded = [];
  for (let holder = box.holder; holder; holder = holder.holder) if (!holder.open) folded.push(holder);
  if (folded.length) fold(folded, true);
  centre(box);
}

function select(box) {
  state.selected = box;
  const panel = byId("node");
  panel.replaceChildren(element("h2", "", box.title), element("p", "", box.name));
  for (const [title, facts] of Object.entries(box.details).filter(([, facts]) => facts.length)) {
    const table = element("table");
    for (const fact of facts) table.append(element("tr", "", ...fact.map((text) => element("td", "", text))));
    panel.append(element("h3", "", title), table);
  }
  if (box.rules) panel.append(element("h3", "", "First tree"), element("pre", "", box.rules));
  showPanel(panel);
  highlight();
}

function showPanel(chosen) {
  const panels = [...byId("panels").children];
  for (const panel of panels) panel.hidden = panel !== chosen;
  press(byId("tabs").children[panels.indexOf(chosen)]);
}

function searchable(box) {
  const values = ["Inputs", "Outputs"].flatMap((title) => (box.details[title] ?? []).map(([name]) => name));
  return (box.text ??= [box.title, box.name, box.warning, ...values].join("\n").toLowerCase());
}

function goToMatch(step) {
  const { matches } = state;
  const index = step ? (matches.indexOf(state.selected) + step + matches.length) % matches.length : 0;
  byId("found").textContent = matches.length ? `${index + 1} of ${matches.length}` : search.value && "no match";
  if (!matches.length) return highlight();
  reveal(matches[index]);
  select(matches[index]);
}

function zoomTo(zoom) {
  const middle = [canvas.scrollLeft + canvas.clientWidth / 2, canvas.scrollTop + canvas.clientHeight / 2];
  const shares = [middle[0] / canvas.scrollWidth, middle[1] / canvas.scrollHeight];
  drawing.style.zoom = state.zoom = Math.min(2, Math.max(0.1, zoom));
  canvas.scrollTo(shares[0] * canvas.scrollWidth - canvas.clientWidth / 2, shares[1] * canvas.scrollHeight - canvas.clientHeight / 2);
}

search.oninput = () => {
  const query = search.value.trim().toLowerCase();
  state.matches = query ? allBoxes.filter((box) => searchable(box).includes(query)) : [];
  goToMatch(0);
};
search.onkeydown = (event) => event.key === "Enter" && goToMatch(event.shiftKey ? -1 : 1);
document.onkeydown = (event) => {
  if (event.key === "/" && event.target !== search) (event.preventDefault(), search.focus());
};
canvas.onpointermove = (event) => {
  if (event.pointerType === "mouse" && event.buttons === 1) canvas.scrollBy(-event.movementX, -event.movementY);
};
byId("zoom-in").onclick = () => zoomTo(state.zoom * 1.25);
byId("zoom-out").onclick = () => zoomTo(state.zoom / 1.25);
byId("zoom-fit").onclick = () =>
  zoomTo(Math.min(1, canvas.clientWidth / (state.drawn.width + 60), canvas.clientHeight / (state.drawn.height + 60)));
byId("fold").hidden = !holders.length;
byId("fold").onclick = () => fold(holders, !holders.every((box) => box.open), holders[0]);
for (const panel of byId("panels").children) byId("tabs").append(button(panel.dataset.title, () => showPanel(panel)));
for (const [key, label] of overlays.length ? [...overlays, [null, "Types only"]] : []) {
  byId("overlays").append(button(label, (chosen) => ((state.overlay = key), press(chosen), draw())));
}
if (overlays.length) press(byId("overlays").firstChild);

draw();
showPanel(document.querySelector('[data-title="Precision"]') ?? byId("panels").firstChild);
if (root.length) reveal(allBoxes.find((box) => box.warning) ?? root[0]);
