
// A report's paragraphs and tables. Each may lead to a node, and a table sorts by any column.

const UNITS = { s: 1, ms: 1e-3, B: 1, kB: 1e3, MB: 1e6, GB: 1e9 };
const NAMED_NUMBERS = new Map([["inf", Infinity], ["-inf", -Infinity], ["exact", Infinity], ["all", Infinity]]);
const collator = new Intl.Collator("en", { numeric: true });

// The number with which a cell starts, in its unit; or NaN.
function numberIn(cell) {
  const match = /^([-+]?\d+(?:,\d{3})*(?:\.\d*)?(?:e[-+]?\d+)?)(?: (s|ms|[kMG]?B)$)?(?=$|[ ,%])/.exec(cell);
  return match ? Number(match[1].replaceAll(",", "")) * (UNITS[match[2]] ?? 1) : NAMED_NUMBERS.get(cell) ?? NaN;
}

// Numbers come first, then text, then empty cells, in either direction.
function sortedBy(rows, column, sign) {
  const keyed = rows.map((row) => ({ row, text: row.cells[column], number: numberIn(row.cells[column]) }));
  const kind = ({ text, number }) => (Number.isNaN(number) ? 1 + !text : 0);
  keyed.sort((a, b) => kind(a) - kind(b) || sign * (kind(a) ? collator.compare(a.text, b.text) : a.number - b.number || 0));
  return keyed.map(({ row }) => row);
}

// Every row of the reports' tables, numbered. One of the user's rows has `names` to be found by.
const reportRows = [];

function rowsOf(table, tab) {
  const { headers, ids, targets } = table;
  table.entries ??= table.rows.map((cells, index) => {
    const row = { cells, target: targets[index], table, tab };
    if (tab) row.number = reportRows.push(row) - 1;
    if (ids == null) return row;
    return Object.assign(row, searchableRow(cells[0], headers.slice(1, ids + 1), cells.slice(1, ids + 1)));
  });
  return table.entries;
}

function follow([number, ...within]) {
  goTo(boxes[number], ...within);
}

// Marks a row of a report, or none, and scrolls to it.
function markRow(row) {
  state.row?.element?.classList.remove("chosen");
  state.row = row;
  if (!row) return;
  if (!row.element?.isConnected) row.table.fillTo(row);
  row.element.classList.add("chosen");
  row.element.cells[0].scrollIntoView({ block: "nearest" });
}

function chooseRow(row) {
  if (row.tab) showTab(row.tab);
  if (row.target) follow(row.target);
  markRow(row.tab ? row : null);
}

function drawRow(row) {
  const { cells, target, table } = row;
  const made = (row.element = element("tr", target ? "leads" : ""));
  made.classList.toggle("chosen", row === state.row);
  const choose = () => (chooseRow(row), record());
  cells.forEach((text, column) => {
    const isName = table.headers.length && !row.isRow && text.length > 24 && !text.includes(" ");
    const content = isName ? longName(text) : text;
    const className = table.right[column] ? "right" : text.length > 40 && !isName && !row.isRow ? "wraps" : "";
    made.append(element("td", className, target && !column ? button(content, choose, "link") : content));
  });
  if (target) on(made, "click", () => getSelection().isCollapsed && choose());
  return made;
}

function drawTable(block) {
  const { headers, right, leftOut } = block;
  const rows = rowsOf(block);
  const [head, body] = [element("tr"), element("tbody")];
  let shown = rows;
  const fill = (order, first) => fillLazily(body, (shown = order).length, (index) => drawRow(order[index]), first);
  block.fillTo = (row) => fill(shown, shown.indexOf(row));
  headers.forEach((header, column) => {
    const cell = element("th", right[column] ? "right" : "");
    const sort = () => {
      const order = { ascending: "descending", descending: null }[cell.ariaSort];
      for (const other of head.children) other.ariaSort = null;
      cell.ariaSort = order === undefined ? "ascending" : order;
      fill(cell.ariaSort ? sortedBy(rows, column, cell.ariaSort === "ascending" ? 1 : -1) : rows);
    };
    if (header) cell.append(rows.length > 1 ? button(header, sort) : header);
    head.append(cell);
  });
  fill(rows);
  const table = element("table", !headers.length ? "facts" : block.ids == null ? "" : "rows", element("thead", "", head), body);
  return leftOut ? [table, element("p", "", `... and ${leftOut.toLocaleString("en")} more`)] : [table];
}

function drawBlocks(blocks) {
  return blocks.flatMap((block) => {
    if (block.rows) return drawTable(block);
    const shows = block.target ? [" ", button("Show", () => showFinding(block.target), "link")] : [];
    return element("p", "", block.text, ...shows);
  });
}
