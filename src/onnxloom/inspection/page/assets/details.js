
// The selected node: what it reads and who reads it, its attributes and trees in full, and what the reports say of it.

const details = byId("node");
const ITEMS_IN_LINE = 5;

function linkTo(box, label) {
  return button(label, () => (goTo(box), record(), details.querySelector("h2").focus({ preventScroll: true })), "link");
}

// The short text, and a button that puts every item in its place.
function withWhole({ text, whole }) {
  const shown = element("div", "text", text);
  if (whole == null) return shown;
  const showAll = async () => {
    const items = (await longText(whole)).split("\n");
    const list = element("div", "whole");
    list.tabIndex = 0;
    fillLazily(list, Math.ceil(items.length / ITEMS_IN_LINE), (line) => {
      const start = line * ITEMS_IN_LINE;
      const made = element("div", "", items.slice(start, start + ITEMS_IN_LINE).join(", "));
      made.dataset.index = start;
      return made;
    });
    shown.replaceChildren(text, list);
    list.focus();
  };
  shown.append(" ", button("Show all", showAll, "link"));
  return shown;
}

function describeInput(input) {
  const constant = input.constant ? [element("div", "text", `from the Constant ${input.constant}`)] : [];
  return [element("div", "", input.source ? linkTo(input.source, input.name) : input.name), ...constant, withWhole(input)];
}

function describeOutput(box, output) {
  const readers = box.readers.filter(({ input }) => input.name === output.name);
  const links = readers.map(({ reader, input }) =>
    element("div", "reader", "→ ", linkTo(reader, `${reader.title} ${reader.name}`.trim()), input.role && ` as ${input.role}`));
  return [element("div", "", output.name), withWhole(output), ...links];
}

function rowsSection(title, rows, describe) {
  if (!rows.length) return [];
  const body = element("tbody");
  fillLazily(body, rows.length, (at) => element("tr", "", element("td", "", rows[at].role), element("td", "", ...describe(rows[at]))));
  return [element("h3", "", title), element("table", `facts ${title.toLowerCase()}`, body)];
}

function forestSection({ text, first, count, rules }, tree = 0, split = null) {
  const [chooser, lines] = [element("input"), element("div", "whole rules")];
  Object.assign(chooser, { type: "number", min: first, max: first + count - 1, value: first + tree, id: "tree" });
  lines.tabIndex = 0;
  const show = async (marked) => {
    const trees = (await longText(rules)).split("\n\n");
    const own = trees[chooser.valueAsNumber - first]?.split("\n") ?? [`The trees here are ${chooser.min} to ${chooser.max}.`];
    const at = own.findIndex((line) => line.endsWith(`# split ${marked}`));
    fillLazily(lines, own.length, (index) => element("div", index === at ? "chosen" : "", own[index]), Math.max(0, at));
    lines.children[at]?.scrollIntoView({ block: "center" });
  };
  on(chooser, "input", () => show(null));
  show(split);
  return [element("h3", "", "Forest"), element("p", "", text), element("label", "", "Tree ", chooser), lines];
}

function showDetails(box, tree, split) {
  details.hidden = byId("height-grip").hidden = !box;
  if (!box) return;
  const title = element("h2", "", box.title);
  title.tabIndex = -1;
  const close = button("×", () => (select(null), record()), "close");
  close.ariaLabel = "Close the details";
  const around = withHolders(box.holder).reverse().flatMap((holder) => [linkTo(holder, holder.title), " / "]);
  details.replaceChildren(
    element("div", "heading", title, element("span", "name", box.name), close),
    ...(around.length ? [element("p", "around", "In ", ...around.slice(0, -1))] : []),
    ...(box.problem ? [element("p", "problem bad", box.problem)] : []),
    ...(box.kind === "module" ? [element("p", "", [box.type, ...Object.values(box.lines).map((line) => line.text)].join("; "))] : []),
    ...Object.entries(box.sections).flatMap(([name, blocks]) => [element("h3", "", name), ...drawBlocks(blocks)]),
    ...rowsSection("Inputs", box.inputs, describeInput),
    ...rowsSection("Outputs", box.outputs, (output) => describeOutput(box, output)),
    ...(box.forest ? forestSection(box.forest, tree, split) : []),
    ...rowsSection("Attributes", box.attributes, (attribute) => [withWhole(attribute)]),
  );
  details.scrollTo(0, 0);
}
