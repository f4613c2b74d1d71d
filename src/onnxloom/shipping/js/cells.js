// One cell of a record as an element of a feed, by the rules that onnxloom has for a table's cells.

import { GROUPED_NUMBER, MISSING_MARKS } from "./layout.js";
import { ARRAYS } from "./tensor.js";

const GROUPED = new RegExp(GROUPED_NUMBER);
const INTEGER = /^([-+]?\d+)(\.0*)?$/;
const FLOAT = /^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)$/i;
const DATE = /^(\d{4}-\d\d-\d\d)(?:[T ](\d\d)(?::(\d\d)(?::(\d\d)(?:\.(\d{1,6}))?)?)?)?$/;

/** The message finishes the sentence "The cell ...". */
export class BadCellError extends Error {}

export function isGap(cell) {
  return cell === null || cell === undefined || Number.isNaN(cell);
}

/** Of a cell that is no gap. A boolean is spelled as it was in Python, when the model was fitted. */
export function asText(cell) {
  if (typeof cell === "boolean") return cell ? "True" : "False";
  if (!["string", "number", "bigint"].includes(typeof cell)) throw new BadCellError("is not text");
  return String(cell);
}

/** NaN for a gap, and a bigint for an integer that a number would round. */
export function asNumber(cell) {
  if (isGap(cell)) return NaN;
  if (typeof cell === "string" || typeof cell === "bigint") return parsed(String(cell));
  if (typeof cell !== "number" && typeof cell !== "boolean") throw new BadCellError("is not a number");
  return Number(cell);
}

function parsed(cell) {
  let text = cell.trim().replace("\u2212", "-");
  if (MISSING_MARKS.includes(text)) return NaN;
  if (/^(true|false)$/i.test(text)) return Number(/^t/i.test(text));
  if (GROUPED.test(text)) text = text.replace(/[^-+.\d]/g, "");
  if (!FLOAT.test(text)) throw new BadCellError("is not a number");
  const number = Number(text.replace(/inf.*/i, "Infinity"));
  const whole = INTEGER.exec(text);
  return whole && !Number.isSafeInteger(number) ? BigInt(whole[1]) : number;
}

/** Of a date, since 1970, and NaN for a gap. It must be text, as a Date does not say whose clock is meant. */
export function asSeconds(cell) {
  const text = typeof cell === "string" ? cell.trim() : undefined;
  if (isGap(cell) || text === "NaT" || MISSING_MARKS.includes(text)) return NaN;
  const [, day, hour = "00", minute = "00", second = "00", fraction = ""] = DATE.exec(text ?? "") ?? [];
  const spelled = `${day}T${hour}:${minute}:${second}.000Z`;
  const time = new Date(spelled);
  // The 30th of February would become a day in March.
  if (time.toJSON() !== spelled) {
    throw new BadCellError("is not a date in text like 2024-01-31 or 2024-01-31 14:30:00, with no time zone");
  }
  return (time.getTime() * 1000 + Number(fraction.padEnd(6, "0"))) / 1e6;
}

/** The number as an element of the type's array, if that can hold it. */
export function fitted(value, type) {
  const number = Number(value);
  if (type.startsWith("float")) {
    const overflows = type === "float32" && Number.isFinite(number) && !Number.isFinite(Math.fround(number));
    if (overflows) throw new BadCellError(`is too large for ${type}`);
    return number;
  }
  if (Number.isNaN(number)) throw new BadCellError(`is missing, and ${type} has no NaN`);
  if (type === "bool" && number !== 0 && number !== 1) throw new BadCellError("is neither true nor false");
  if (Number.isInteger(number)) {
    const element = type.endsWith("int64") ? BigInt(value) : number;
    if (ARRAYS.get(type).of(element)[0] === element) return element;
  }
  throw new BadCellError(`does not fit ${type}`);
}
