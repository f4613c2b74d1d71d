
// What matters overall, and the waterfall of one row.

const FEW = 14, MOST_DOTS = 400;
const METHODS = { tree: "exact", linear: "exact", enumerated: "exact, by enumeration", sampled: "sampled, ± one standard error" };
// With no `output` chosen, a row is shown for its predicted class.
const state = { row: 0, output: null, all: { overall: false, waterfall: false } };
const hasClasses = data.classifier && data.outputs.length > 1;
// Of several scores, only those that each go through a logistic of their own are log-odds.
const link = data.scale !== "log-odds" ? "" : data.outputs.length === 1 ? "LOGISTIC" : data.link;
const SCALES = {
  output: { summary: "", total: "Prediction" },
  probability: { summary: ", as a probability", total: "Probability" },
  log: { summary: ", as a logarithm", total: "Logarithm" },
  "path-length": { summary: ", as the length of a path", total: "Path length" },
  LOGISTIC: { summary: ", in log-odds", total: "Log-odds" },
  SOFTMAX: { summary: ", as scores before the softmax", total: "Score" },
};
const scale = SCALES[link || data.scale] ?? { summary: ", as scores before they become probabilities", total: "Score" };

function add(parent, className, text = "", style = {}) {
  const made = parent.appendChild(element("div", className, text));
  Object.assign(made.style, style);
  return made;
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

// A bare number needs a word that says what it is.
const outputName = (output) => (/^-?[\d.]+$/.test(data.outputs[output]) ? `${data.classifier ? "class" : "target"} ` : "") + data.outputs[output];
const scoresOf = (row) => row.values.map((values, output) => data.base[output] + sum(values));
const predicted = (row) => scoresOf(row).reduce((best, score, output, scores) => (score > scores[best] ? output : best), 0);
const shownOutput = () => state.output ?? (hasClasses ? predicted(data.rows[state.row]) : 0);

// Null where the model gives none.
function probabilitiesOf(row) {
  const scores = scoresOf(row);
  if (link === "LOGISTIC") return scores.map((score) => 1 / (1 + Math.exp(-score)));
  if (link !== "SOFTMAX") return data.scale === "probability" ? scores : null;
  const highest = Math.max(...scores), powers = scores.map((score) => Math.exp(score - highest)), whole = sum(powers);
  return powers.map((power) => power / whole);
}

function verdictOn(row) {
  if (!data.classifier || !scoresOf(row).every(Number.isFinite)) return "";
  const probabilities = probabilitiesOf(row), best = predicted(row), output = shownOutput();
  const chance = (of) => (probabilities ? `, with probability ${probabilities[of].toFixed(3)}` : "");
  const shown = `The chart is for ${outputName(output)}${chance(output)}.`;
  if (!hasClasses) return shown;
  return `Predicted: ${outputName(best)}${chance(best)}.` + (output === best ? "" : ` ${shown}`);
}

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
  const output = shownOutput();
  byId("overall-title").textContent = "What matters overall" + (data.outputs.length > 1 ? `, for ${outputName(output)}` : "");
  const chart = byId("overall"), means = data.means[output], order = shortList("overall", largestFirst(means));
  const rows = data.rows.slice(0, order.length > 100 ? MOST_DOTS / 8 : MOST_DOTS), format = formatter(means[order[0]]);
  const reach = Math.max(...rows.map((row) => Math.max(...order.map((f) => Math.abs(row.values[output][f]))))) || 1;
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
      const value = row.values[output][feature];
      if (value === null) return;
      const rank = (sorted.indexOf(numbers[number]) + sorted.lastIndexOf(numbers[number])) / 2 / (sorted.length - 1 || 1);
      const background = !Number.isFinite(numbers[number]) ? "" : `color-mix(in oklab, var(--up) ${percent(rank)}, var(--down))`;
      const dot = add(track, "dot", "", { left: percent(0.5 + value / reach / 2), top: percent(0.2 + 0.6 * (number * 0.618 % 1)), background });
      dot.title = `${row.label}: ${cellOf(row, feature)}, ${format(value, true)}`;
      on(dot, "click", () => choose({ row: number }));
    });
  }
}

function drawWaterfall() {
  const output = shownOutput();
  const chart = byId("waterfall"), row = data.rows[state.row], values = row.values[output];
  const order = largestFirst(values), shown = shortList("waterfall", order), rest = order.slice(shown.length);
  const steps = shown.map((f) => ({ name: data.features[f], cell: cellOf(row, f), value: values[f], error: row.errors?.[output][f] }));
  if (rest.length) steps.push({ name: `${rest.length} other columns`, value: sum(rest.map((f) => values[f])) });
  const levels = [data.base[output]];
  for (const step of steps) levels.push(levels.at(-1) + (step.value ?? NaN));
  const finite = levels.filter(Number.isFinite), low = Math.min(...finite), span = Math.max(...finite) - low;
  const at = (level) => percent((level - low) / (span || 1)), format = formatter(span || Math.abs(low));

  function total(name, level) {
    addName(chart, name, "", "total");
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
  total(scale.total, levels.at(-1));
  byId("verdict").textContent = verdictOn(row);
}

let drawnOverall = "", rowBeforeSearch = 0;

// The controls and the charts are both set from here, so they agree.
function show(shown) {
  Object.assign(state, shown);
  if (!search.input.value) rowBeforeSearch = state.row;
  byId("row").value = state.row;
  byId("output").value = state.output ?? (hasClasses ? "" : 0);
  byId("previous").disabled = state.row === 0;
  byId("next").disabled = state.row === data.rows.length - 1;
  const overall = `${shownOutput()} ${state.all.overall}`;
  if (overall !== drawnOverall) drawOverall();
  drawnOverall = overall;
  drawWaterfall();
}

function choose(change, gesture) {
  if (gesture !== "search" && "row" in change) search.clear();
  show(change);
  remember(state, gesture);
}

function absent(typed) {
  const held = data.rows.length.toLocaleString("en"), count = data.count.toLocaleString("en");
  if (data.rows.length === data.count) return `${typed} is not here: no row of the ${count} is named so.`;
  const cure = data.count <= data.most
    ? `To include them all, use ${data.option.replace("{}", data.count)}.`
    : `A page holds at most ${data.most.toLocaleString("en")} of them (${data.option.replace("{}", data.most)}), so explain that row alone.`;
  return `${typed} is not here: the page has the first ${held} of ${count} rows. ${cure}`;
}

const subject = data.classifier && data.outputs.length === 1 ? `class ${data.outputs[0]}` : data.output;
const counting = data.ids?.length ? "" : " Rows are counted from 0.";
byId("summary").textContent = data.count ? `Shapley values for ${subject}${scale.summary}: ${METHODS[data.method]}.${counting}` : "There are no rows.";
document.querySelector("main").hidden = !data.count;
if (data.count) {
  byId("output-choice").hidden = data.outputs.length === 1;
  byId("output-kind").textContent = data.classifier ? "Class" : "Target";
  if (hasClasses) byId("output").add(new Option("Each row's predicted one", ""));
  data.outputs.forEach((name, number) => byId("output").add(new Option(name, number)));
  data.rows.forEach((row, place) => {
    const named = row.ids.map((id, at) => `${data.ids[at]} ${id}`).join(", ");
    const label = named || `row ${row.number}${row.file ? ` of ${row.file}` : ""}`;
    Object.assign(row, searchableRow(row.number, data.ids, row.ids), { place, label });
    if (row.file) row.names.push(label, `row ${row.number} of ${row.file.split(/[\\/]/).at(-1)}`);
    byId("row").add(new Option(label, place));
  });
  on(byId("output"), "change", ({ target }) => choose({ output: target.value ? Number(target.value) : null }, "output"));
  on(byId("row"), "change", ({ target }) => choose({ row: Number(target.value) }, "rows"));
  on(byId("previous"), "click", () => choose({ row: state.row - 1 }, "rows"));
  on(byId("next"), "click", () => choose({ row: state.row + 1 }, "rows"));
  for (const chart of ["overall", "waterfall"]) {
    on(byId(`${chart}-more`), "click", () => choose({ all: { ...state.all, [chart]: !state.all[chart] } }, "more"));
  }
  searchAmong(() => data.rows, (match) => choose({ row: match?.place ?? rowBeforeSearch }, "search"), absent);
  keepState({ ...state, output: data.of }, show);
}
