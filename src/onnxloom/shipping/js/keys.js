// Decides which keys of some records go to which input.

import { FeedError, listed } from "./errors.js";

const ALIKE = 0.65;

const plain = (name) => name.normalize("NFKC").trim().toLowerCase();
// Exporters replace each character that is not part of a word, and some replace accented letters too.
const asExported = (name) => plain(name).replace(/[^\p{L}\p{N}]/gu, "_");
const asExportedInAscii = (name) => plain(name).replace(/[^0-9a-z]/gu, "_");
const words = (name) => plain(name).match(/[\p{L}\p{N}]+/gu)?.join("_");
const isNamed = (input) => input.columns[0]?.name !== undefined;
// An input whose columns have no names may get a list under its own.
const namesOf = (input) => (isNamed(input) ? input.columns.map(({ name }) => name) : [input.name]);
// 0 if it is open.
const widthOf = (input) => input.row_shape.reduce((product, size) => product * size, 1);

export function keysByInput(inputs, records) {
  const all = new Set();
  for (const record of records) for (const key of Object.keys(record)) all.add(key);
  const keys = [...all];
  // A key that bears exactly one of the model's names stands for no other.
  const exact = new Set(inputs.flatMap(namesOf));
  const free = keys.filter((key) => !exact.has(key));
  const found = (name) => (all.has(name) ? name : fitting(name, free));
  const chosen = inputs.map((input) => {
    const own = namesOf(input).map(found);
    if (isNamed(input) || own[0] !== undefined) return own;
    return Array.from({ length: widthOf(input) || 1 }, (_, part) => found(`${input.name}_${part}`));
  });
  const missing = inputs.filter((_, number) => chosen[number].includes(undefined));
  if (missing.length === 1 && mayGoInOrder(missing[0], inputs.length)) {
    const number = inputs.indexOf(missing[0]);
    const taken = new Set(chosen.filter((_, other) => other !== number).flat());
    chosen[number] = keys.filter((key) => !taken.has(key));
    checkInOrder(missing[0], chosen[number]);
  } else if (missing.length) {
    const absent = missing.flatMap(namesOf).filter((name) => found(name) === undefined);
    throw new FeedError(`The model takes ${listed(absent)}, which the records lack. They have ${listed(keys) || "no keys"}.`);
  }
  const used = chosen.flat();
  const shared = used.find((key, place) => !exact.has(key) && used.indexOf(key) < place);
  if (shared !== undefined) throw new FeedError(`The column '${shared}' fits more than one of the model's.`);
  checkSpelling(records, used, free.filter((key) => !used.includes(key)));
  return chosen;
}

/** Punctuation tells `price` from `price %`, and is overlooked only when nothing fits with it. */
function fitting(name, keys) {
  let fits = keys.filter((key) => [asExported(key), asExportedInAscii(key)].includes(asExported(name)));
  if (!fits.length && words(name)) fits = keys.filter((key) => words(key) === words(name));
  if (fits.length > 1) throw new FeedError(`More than one column fits '${name}': ${listed(fits)}.`);
  return fits[0];
}

function mayGoInOrder(input, nInputs) {
  return !isNamed(input) || (nInputs === 1 && input.columns.length === 1 && input.columns[0].name === input.name);
}

function checkInOrder(input, keys) {
  const width = widthOf(input);
  if (!keys.length || (keys.length > 1 && width && width !== keys.length)) {
    throw new FeedError(`The input '${input.name}' takes ${width || "some"} columns, and gets ${keys.length}: ${listed(keys)}.`);
  }
  // An object lists the keys that are whole numbers first, and sorted, in whatever order they were written.
  const moved = keys.filter((key) => /^(0|[1-9]\d*)$/.test(key));
  const arePlaces = [0, 1].some((first) => keys.every((key, place) => key === String(first + place)));
  if (keys.length > 1 && moved.length && !arePlaces) {
    throw new FeedError(
      `The input '${input.name}' takes its columns by position, and JavaScript does not keep the order of keys such as ` +
        `'${moved[0]}'. Give the values as an array, under the key '${input.name}'.`,
    );
  }
  const parts = keys.map((key) => /^(.*?)(\d+)$/s.exec(key));
  const areNumbered = parts.every((part, n) => part && part[1] === parts[0][1] && (!n || +part[2] >= +parts[n - 1][2]));
  if (keys.length > 1 && !areNumbered) {
    console.warn(`The model does not name the columns of its input '${input.name}', so it takes them by position: ${listed(keys)}.`);
  }
}

/** A record may lack a key that is used, but not have a misspelling in its place. */
function checkSpelling(records, used, spare) {
  const has = Object.hasOwn;
  for (const wanted of used) {
    const others = spare.filter((key) => !records.some((record) => has(record, key) && has(record, wanted)));
    const key = others.find((other) => likeness(other.toLowerCase(), wanted.toLowerCase()) >= ALIKE);
    if (key !== undefined) {
      const row = records.findIndex((record) => has(record, key));
      throw new FeedError(`In row ${row} (counting from 0), the record has the key '${key}' where others have '${wanted}'.`);
    }
    if (others.length) {
      console.warn(`Some records lack the key '${wanted}', which is taken as missing. Only those have ${listed(others)}.`);
    }
  }
}

/** The share of their characters that lie in a longest common subsequence. */
function likeness(a, b) {
  let lengths = Array(b.length + 1).fill(0);
  for (let i = 0; i < a.length; i++) {
    const next = [0];
    for (let j = 0; j < b.length; j++) next.push(a[i] === b[j] ? lengths[j] + 1 : Math.max(next[j], lengths[j + 1]));
    lengths = next;
  }
  return (2 * lengths[b.length]) / (a.length + b.length);
}
