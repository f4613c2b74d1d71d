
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

function follow([number, ...within]) {
  goTo(boxes[number], ...within);
}

function drawRow({ cells, target }, headers) {
  const row = element("tr", target ? "leads" : "");
  const choose = () => {
    for (const other of row.closest("section").querySelectorAll("tr.chosen")) other.classList.remove("chosen");
    row.classList.add("chosen");
    follow(target);
    if (row.isConnected) row.cells[0].scrollIntoView({ block: "nearest" });
  };
  cells.forEach((text, column) => {
    const isName = headers.length && text.length > 24 && !text.includes(" ");
    const content = isName ? longName(text) : text;
    const className = headers[column]?.startsWith(">") ? "right" : text.length > 40 && !isName ? "wraps" : "";
    row.append(element("td", className, target && !column ? button(content, choose, "link") : content));
  });
  if (target) on(row, "click", () => getSelection().isCollapsed && choose());
  return row;
}

function drawTable({ headers, rows: cells, targets, leftOut }) {
  const rows = cells.map((own, index) => ({ cells: own, target: targets[index] }));
  const [head, body] = [element("tr"), element("tbody")];
  const fill = (order) => fillLazily(body, order.length, (index) => drawRow(order[index], headers));
  headers.forEach((header, column) => {
    const cell = element("th", header.startsWith(">") ? "right" : "");
    const sort = () => {
      const order = { ascending: "descending", descending: null }[cell.ariaSort];
      for (const other of head.children) other.ariaSort = null;
      cell.ariaSort = order === undefined ? "ascending" : order;
      fill(cell.ariaSort ? sortedBy(rows, column, cell.ariaSort === "ascending" ? 1 : -1) : rows);
    };
    if (header) cell.append(rows.length > 1 ? button(header.replace(/^>/, ""), sort) : header.replace(/^>/, ""));
    head.append(cell);
  });
  fill(rows);
  const table = element("table", headers.length ? "" : "facts", element("thead", "", head), body);
  return leftOut ? [table, element("p", "", `... and ${leftOut.toLocaleString("en")} more`)] : [table];
}

function drawBlocks(blocks) {
  return blocks.flatMap((block) => {
    if (block.rows) return drawTable(block);
    const shows = block.target ? [" ", button("Show", () => follow(block.target), "link")] : [];
    return element("p", "", block.text, ...shows);
  });
}
