"use strict";
// Names and cells come from the user's data, so they are only ever set as text.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const FEW = 14, MOST_DOTS = 400;
const METHODS = { tree: "exact", linear: "exact", enumerated: "exact, by enumeration", sampled: "sampled, ± one standard error" };
const state = { row: 0, output: 0, all: { overall: false, waterfall: false } };

function add(parent, className, text = "", style = {}) {
  const element = parent.appendChild(Object.assign(document.createElement("div"), { className, textContent: text }));
  Object.assign(element.style, style);
  return element;
}

function addName(chart, name, cell = "", kind = "") {
  const label = add(chart, `name ${kind}`);
  add(label, "", name);
  add(label, "cell", cell);
  label.title = name + cell;
}

const sum = (numbers) => numbers.reduce((total, number) => total + (number ?? NaN), 0);
const percent = (share) => `${100 * share}%`;
const largestFirst = (sizes) => [...sizes.keys()].sort((a, b) => Math.abs(sizes[b] ?? Infinity) - Math.abs(sizes[a] ?? Infinity));
const cellOf = (row, feature) => row.cells[feature] || "(missing)";

// One number of decimals for a chart, enough for four digits of its largest number.
function formatter(largest) {
  const digits = Math.min(Math.max(3 - Math.floor(Math.log10(largest || 1)), 0), 12);
  const options = { minimumFractionDigits: digits, maximumFractionDigits: digits };
  return (number, signed) => Number.isFinite(number)
    ? number.toLocaleString("en", { ...options, signDisplay: signed ? "exceptZero" : "auto" }).replace("-", "\u2212")
    : "undefined";
}

function shortList(chart, order) {
  const button = byId(`${chart}-more`);
  button.hidden = order.length <= FEW + 1;
  button.textContent = state.all[chart] ? "Show fewer" : `Show all ${order.length} columns`;
  return button.hidden || state.all[chart] ? order : order.slice(0, FEW);
}

function drawOverall() {
  const chart = byId("overall"), means = data.means[state.output], order = shortList("overall", largestFirst(means));
  const rows = data.rows.slice(0, order.length > 100 ? MOST_DOTS / 8 : MOST_DOTS), format = formatter(means[order[0]]);
  const reach = Math.max(...rows.map((row) => Math.max(...order.map((f) => Math.abs(row.values[state.output][f]))))) || 1;
  byId("overall-note").textContent = `Bars: the mean size of a column's contribution over ${data.count.toLocaleString("en")} rows. `
    + `Dots: its contribution to each of the first ${rows.length}, blue for a low value, orange for a high one and grey for text.`;
  chart.replaceChildren();
  for (const feature of order) {
    addName(chart, data.features[feature]);
    add(add(chart, "track"), "bar", "", { width: percent(means[feature] / (means[order[0]] || 1)) });
    add(chart, "number", format(means[feature]));
    const track = add(chart, "track"), numbers = rows.map((row) => Number(row.cells[feature] || NaN));
    const sorted = numbers.filter(Number.isFinite).sort((a, b) => a - b);
    add(track, "rule", "", { left: "50%" });
    rows.forEach((row, number) => {
      const value = row.values[state.output][feature];
      if (value === null) return;
      const rank = (sorted.indexOf(numbers[number]) + sorted.lastIndexOf(numbers[number])) / 2 / (sorted.length - 1 || 1);
      const background = !Number.isFinite(numbers[number]) ? "" : `color-mix(in oklab, var(--up) ${percent(rank)}, var(--down))`;
      const dot = add(track, "dot", "", { left: percent(0.5 + value / reach / 2), top: percent(0.2 + 0.6 * (number * 0.618 % 1)), background });
      dot.title = `${row.label}: ${cellOf(row, feature)}, ${format(value, true)}`;
      dot.onclick = () => choose(number);
    });
  }
}

function drawWaterfall() {
  const chart = byId("waterfall"), row = data.rows[state.row], values = row.values[state.output];
  const order = largestFirst(values), shown = shortList("waterfall", order), rest = order.slice(shown.length);
  const steps = shown.map((f) => ({ name: data.features[f], cell: cellOf(row, f), value: values[f], error: row.errors?.[state.output][f] }));
  if (rest.length) steps.push({ name: `${rest.length} other columns`, value: sum(rest.map((f) => values[f])) });
  const levels = [data.base[state.output]];
  for (const step of steps) levels.push(levels.at(-1) + (step.value ?? NaN));
  const finite = levels.filter(Number.isFinite), low = Math.min(...finite), span = Math.max(...finite) - low;
  const at = (level) => percent((level - low) / (span || 1)), format = formatter(span || Math.abs(low));

  function total(name, level, note = "") {
    addName(chart, name, note, "total");
    add(add(chart, "track"), "rule total", "", { left: at(level) }).hidden = !Number.isFinite(level);
    add(chart, "number total", format(level));
  }

  chart.replaceChildren();
  total("Mean of the background", levels[0]);
  steps.forEach(({ name, cell, value, error }, number) => {
    addName(chart, name, cell && ` = ${cell}`);
    const track = add(chart, "track"), way = value > 0 ? "up" : value < 0 ? "down" : "";
    if (Number.isFinite(levels[number + 1])) {
      add(track, "rule", "", { left: at(levels[number]), top: "-5px" });
      add(track, `bar ${way}`, "", { left: at(Math.min(levels[number], levels[number + 1])), width: at(low + Math.abs(value)) });
    }
    add(chart, `number ${way}`, format(value, true) + (error === undefined ? "" : ` ± ${format(error)}`));
  });
  const end = levels.at(-1), isBinary = data.scale === "log-odds" && data.outputs.length === 1 && Number.isFinite(end);
  total("Prediction", end, isBinary ? ` (probability ${(1 / (1 + Math.exp(-end))).toPrecision(3)})` : "");
}

function choose(row) {
  byId("row").value = state.row = row;
  byId("previous").disabled = row === 0;
  byId("next").disabled = row === data.rows.length - 1;
  drawWaterfall();
}

function find() {
  const text = byId("search").value.trim().toLowerCase(), labels = data.rows.map((row) => row.label.toLowerCase());
  const whole = labels.findIndex((label) => `${label},`.includes(` ${text},`));
  const row = whole < 0 ? labels.findIndex((label) => label.includes(text)) : whole;
  byId("found").textContent = row < 0 ? `Not among the first ${data.rows.length.toLocaleString("en")} rows.` : "";
  if (text && row >= 0) choose(row);
}

const subject = data.classifier && data.outputs.length === 1 ? `class ${data.outputs[0]}` : data.output;
const scale = data.scale === "output" ? "" : data.scale === "log-odds" ? ", in log-odds" : ", as a probability";
byId("summary").textContent = data.count ? `Shapley values for ${subject}${scale}: ${METHODS[data.method]}.` : "There are no rows.";
document.querySelector("main").hidden = !data.count;
if (data.count) {
  byId("output-choice").hidden = data.outputs.length === 1;
  byId("output-kind").textContent = data.classifier ? "Class" : "Target";
  data.outputs.forEach((name, number) => byId("output").add(new Option(name, number)));
  data.rows.forEach((row, number) => byId("row").add(new Option(row.label, number)));
  byId("output").onchange = (event) => { state.output = Number(event.target.value); drawOverall(); drawWaterfall(); };
  byId("row").onchange = (event) => choose(Number(event.target.value));
  byId("previous").onclick = () => choose(state.row - 1);
  byId("next").onclick = () => choose(state.row + 1);
  byId("search").oninput = find;
  for (const [chart, draw] of [["overall", drawOverall], ["waterfall", drawWaterfall]]) {
    byId(`${chart}-more`).onclick = () => { state.all[chart] = !state.all[chart]; draw(); };
  }
  drawOverall();
  choose(0);
}
