import { FeedError } from "./errors.js";

/** The array that holds each type. A 16-bit float is its bits. */
export const ARRAYS = new Map([
  ["float32", Float32Array],
  ["float64", Float64Array],
  ["int8", Int8Array],
  ["uint8", Uint8Array],
  ["int16", Int16Array],
  ["uint16", Uint16Array],
  ["int32", Int32Array],
  ["uint32", Uint32Array],
  ["int64", BigInt64Array],
  ["uint64", BigUint64Array],
  ["bool", Uint8Array],
  ["float16", Uint16Array],
  ["bfloat16", Uint16Array],
]);

/** `new Tensor(type, data, dims)`, or `new Tensor(data, dims)` if the data shows its type. */
export class Tensor {
  constructor(type, data, dims) {
    if (typeof type !== "string") [type, data, dims] = [typeOf(type), type, data];
    this.type = type;
    this.data = checkedData(type, data);
    this.dims = dims ?? [this.data.length];
    this.size = sizeOf(this.dims);
    if (this.size !== this.data.length) {
      throw new FeedError(`The dims [${this.dims}] take ${this.size} elements, and the data has ${this.data.length}.`);
    }
  }

  get location() {
    return "cpu";
  }

  async getData() {
    return this.data;
  }

  reshape(dims) {
    return new Tensor(this.type, this.data, dims);
  }

  /** There is nothing to free: the data is an ordinary array. */
  dispose() {}
}

/** Unlike `instanceof`, this knows the arrays of another frame or test sandbox too. */
function kindOf(data) {
  const kind = ArrayBuffer.isView(data) ? data[Symbol.toStringTag] : undefined;
  return kind === "Uint8ClampedArray" ? "Uint8Array" : kind;
}

function typeOf(data) {
  if (Array.isArray(data) && typeof data[0] === "string") return "string";
  if (Array.isArray(data) && typeof data[0] === "boolean") return "bool";
  if (kindOf(data) === "Float16Array") return "float16";
  for (const [type, array] of ARRAYS) if (kindOf(data) === array.name) return type;
  throw new FeedError('The data does not show its type. Name it, as in new Tensor("float32", data, dims).');
}

function sizeOf(dims) {
  if (!Array.isArray(dims) || !dims.every((size) => Number.isSafeInteger(size) && size >= 0)) {
    throw new FeedError("The dims must be an array of whole numbers, none of them negative.");
  }
  return dims.reduce((product, size) => product * size, 1);
}

function checkedData(type, data) {
  if (type === "string") {
    if (!Array.isArray(data)) throw new FeedError("The data of a string tensor must be an array.");
    return data;
  }
  const array = ARRAYS.get(type);
  if (!array) throw new FeedError(`There is no type '${type}'.`);
  if (kindOf(data) === array.name || (type === "float16" && kindOf(data) === "Float16Array")) return data;
  if (type.endsWith("float16")) throw new FeedError(`The data of a ${type} tensor must be its bits, in a Uint16Array.`);
  if (!Array.isArray(data)) throw new FeedError(`The data of a ${type} tensor must be a ${array.name} or an array.`);
  return converted(type, array, data);
}

/** A typed array would silently take null as 0, and wrap an integer that is too large. */
function converted(type, array, items) {
  const isFloat = type.startsWith("float");
  const convert = type.endsWith("int64") ? BigInt : Number;
  const data = new array(items.length);
  for (let index = 0; index < items.length; index++) {
    const item = items[index];
    const isNumber = typeof item === "number" || typeof item === "bigint" || typeof item === "boolean";
    let fits = isNumber && (isFloat || Number.isInteger(Number(item)));
    if (fits) {
      data[index] = convert(item);
      fits = isFloat || data[index] === convert(item);
    }
    if (!fits) {
      throw new FeedError(`Element ${index} is the ${typeof item} ${String(item).slice(0, 40)}, which is no ${type}.`);
    }
  }
  return data;
}
