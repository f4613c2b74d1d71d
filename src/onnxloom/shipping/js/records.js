// A session's `score`: records to feeds, and outputs to records.

import { BadCellError, asNumber, asSeconds, asText, fitted, isGap } from "./cells.js";
import { FeedError, RunError, listed } from "./errors.js";
import { keysByInput } from "./keys.js";
import { layout } from "./layout.js";
import { Tensor } from "./tensor.js";

const BATCH_ROWS = 1000;
const MOST_SHOWN = 5;
const NOT_TAKEN = "and the estimator that this model was converted from takes none in that column";

export async function scored(records, run) {
  if (layout.refusal) throw new FeedError(layout.refusal);
  if (!records.every((record) => Object.prototype.toString.call(record) === "[object Object]")) {
    throw new FeedError("`score` takes an object with a value for each column, or an array of those.");
  }
  if (!records.length) return [];
  const tables = keysByInput(layout.inputs, records).map((keys, n) => rowsOf(layout.inputs[n], keys, records));
  const size = layout.fixed_rows || BATCH_ROWS;
  const batches = [];
  for (let start = 0; start < records.length; start += size) {
    const count = Math.min(size, records.length - start);
    // Repeats fill up the last batch of a model that takes only one size.
    const fed = Array.from({ length: layout.fixed_rows || count }, (_, row) => start + (row % count));
    const feeds = layout.inputs.map((input, n) => [input.name, tensorOf(input, fed.map((row) => tables[n][row]))]);
    batches.push(resultRecords(await run(Object.fromEntries(feeds)), fed.length).slice(0, count));
  }
  return batches.flat();
}

function rowsOf(input, keys, records) {
  if (input.type.endsWith("float16")) throw new FeedError(`The input '${input.name}' is ${input.type}: use \`run\`.`);
  const rows = records.map(() => []);
  keys.forEach((key, number) => {
    const unseen = new Set();
    const convert = converter(input.columns.length === keys.length ? input.columns[number] : {}, input.type, unseen);
    let length;
    records.forEach((record, row) => {
      const cell = Object.hasOwn(record, key) ? record[key] : undefined;
      try {
        const items = itemsOf(cell);
        length ??= items.length;
        if (items.length !== length) throw new BadCellError(`is not a list of ${length} values`);
        for (const item of items) rows[row].push(convert(item));
      } catch (error) {
        if (!(error instanceof BadCellError)) throw error;
        const value = isGap(cell) ? "an empty cell" : `'${String(cell).slice(0, 60)}'`;
        throw new FeedError(`In row ${row} (counting from 0), column '${key}': ${value} ${error.message}.`);
      }
    });
    const shown = listed([...unseen].slice(0, MOST_SHOWN));
    if (shown) console.warn(`In column '${key}', there is a category that the model has never seen: ${shown}.`);
  });
  return rows;
}

function itemsOf(cell) {
  return Array.isArray(cell) || ArrayBuffer.isView(cell) ? Array.from(cell).flatMap(itemsOf) : [cell];
}

/** Converts the cells of one column, and adds to `unseen` those that are no category of the model's. */
function converter({ categories, known, gap = "", date, gapless, finite }, type, unseen) {
  const isCoded = categories && type !== "string";
  const isText = type === "string" || (isCoded && typeof categories[0] === "string");
  const codes = new Map((categories ?? known ?? []).map((category, code) => [category, code]));
  const numberOf = date ? asSeconds : asNumber;
  return (cell) => {
    if (gapless && isGap(isText ? cell : numberOf(cell))) throw new BadCellError(`is a gap, ${NOT_TAKEN}`);
    if (isText && isGap(cell)) return type === "string" ? gap : fitted(NaN, type);
    const value = isText ? asText(cell) : numberOf(cell);
    const category = isText ? value : Number(value);
    if (finite && Math.abs(category) === Infinity) throw new BadCellError(`is an infinity, ${NOT_TAKEN}`);
    // An encoder holds fractions as float32.
    const isKnown = codes.has(category) || (!isText && codes.has(Math.fround(category)));
    if (codes.size && !isKnown && !isGap(category) && category !== "") unseen.add(value);
    if (isCoded) return fitted(codes.get(category) ?? NaN, type);
    return isText ? value : fitted(value, type);
  };
}

function tensorOf({ name, type, row_shape: shape }, rows) {
  const width = rows[0].length;
  const known = shape.reduce((product, size) => product * (size ?? 1), 1);
  if (shape.includes(null) ? width % known : width !== known) {
    throw new FeedError(`Rows of ${width} values cannot fill the input '${name}'.`);
  }
  return new Tensor(type, rows.flat(), [rows.length, ...shape.map((size) => size ?? width / known)]);
}

function resultRecords(results, count) {
  const rows = Array.from({ length: count }, () => new Map());
  for (const { name, labels } of layout.outputs) {
    const { type, dims, data } = results[name];
    if (type.endsWith("float16")) throw new FeedError(`The output '${name}' is ${type}: use \`run\`.`);
    // Some exporters write a label as [1, N], or squeeze the result of a single row.
    if (dims[0] !== count && String(dims) !== `1,${count}` && count !== 1) {
      throw new RunError(`The output '${name}' does not give a row for each of the ${count} rows fed.`);
    }
    const width = data.length / count;
    for (let place = 0; place < width; place++) {
      const key = labels.length === width ? `${name}_${labels[place]}` : width === 1 ? name : `${name}_${place}`;
      if (rows[0].has(key)) throw new FeedError(`The result would have more than one column named '${key}'.`);
      rows.forEach((row, number) => row.set(key, plainValue(data[number * width + place], type)));
    }
  }
  return rows.map((row) => Object.fromEntries(row));
}

function plainValue(element, type) {
  if (type === "bool") return Boolean(element);
  return typeof element === "bigint" && Number.isSafeInteger(Number(element)) ? Number(element) : element;
}
