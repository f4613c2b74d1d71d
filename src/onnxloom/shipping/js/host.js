// Moves tensors into and out of an instance's memory. The other side is `web.c`.

import { FeedError, RunError } from "./errors.js";
import { ARRAYS, Tensor } from "./tensor.js";

// Offsets in C's tensor.
const TYPE = 0;
const RANK = 4;
const SHAPE = 8;
const DATA = 136;
const BAD_INPUT = 1;
const POINTER_BYTES = 4;
const encoder = new TextEncoder();
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

export class Host {
  #exports;
  #bytes = new Uint8Array();
  #view;

  constructor(exports) {
    this.#exports = exports;
  }

  /** Memory that has grown has a new buffer, and leaves the old one empty. */
  #refresh() {
    if (this.#bytes.length) return;
    this.#bytes = new Uint8Array(this.#exports.memory.buffer);
    this.#view = new DataView(this.#bytes.buffer);
  }

  feed(position, input, { data, dims }) {
    const isText = input.type === "string";
    const nBytes = isText ? roomForText(input, data) : data.byteLength;
    const tensor = this.#exports.input(position, nBytes) >>> 0;
    this.#refresh();
    if (!tensor) throw new RunError(this.#message());
    const view = this.#view;
    view.setInt32(tensor + TYPE, input.typeNumber, true);
    view.setInt32(tensor + RANK, dims.length, true);
    dims.forEach((size, axis) => view.setBigInt64(tensor + SHAPE + 8 * axis, BigInt(size), true));
    const start = view.getUint32(tensor + DATA, true);
    if (isText) this.#writeTexts(data, start, start + nBytes);
    else if (input.type === "bool") this.#bytes.set(data.map(Boolean), start);
    else this.#bytes.set(new Uint8Array(data.buffer, data.byteOffset, nBytes), start);
  }

  /** The pointers come first, and then the texts. */
  #writeTexts(texts, start, end) {
    let next = start + POINTER_BYTES * texts.length;
    texts.forEach((text, index) => {
      this.#view.setUint32(start + POINTER_BYTES * index, next, true);
      next += encoder.encodeInto(text, this.#bytes.subarray(next, end)).written;
      this.#bytes[next++] = 0;
    });
  }

  /** `wanted` has a flag for each output. */
  run(wanted) {
    wanted.forEach((isWanted, position) => this.#exports.want(position, isWanted));
    const status = this.#exports.run();
    this.#refresh();
    if (status) throw new (status === BAD_INPUT ? FeedError : RunError)(this.#message());
  }

  /** A copy, which later runs leave alone. */
  result(position, { name, type }) {
    const view = this.#view;
    const tensor = this.#exports.output(position) >>> 0;
    const dims = [];
    let size = 1;
    for (let axis = 0; axis < view.getInt32(tensor + RANK, true); axis++) {
      dims.push(Number(view.getBigInt64(tensor + SHAPE + 8 * axis, true)));
      size *= dims[axis];
    }
    const start = view.getUint32(tensor + DATA, true);
    try {
      const data = type === "string" ? this.#texts(start, size) : new (ARRAYS.get(type))(view.buffer, start, size).slice();
      return new Tensor(type, data, dims);
    } catch (cause) {
      throw new RunError(`There is no memory for the output '${name}'.`, { cause });
    }
  }

  /** Equal labels share an address, so each is decoded once. */
  #texts(start, count) {
    const known = new Map();
    return Array.from(new Uint32Array(this.#view.buffer, start, count), (address) => {
      if (!known.has(address)) known.set(address, this.#text(address));
      return known.get(address);
    });
  }

  #text(address) {
    return decoder.decode(this.#bytes.subarray(address, this.#bytes.indexOf(0, address)));
  }

  #message() {
    return this.#text(this.#exports.message() >>> 0);
  }
}

function roomForText(input, texts) {
  let nBytes = 0;
  for (let index = 0; index < texts.length; index++) {
    const text = texts[index];
    if (typeof text !== "string" || text.includes("\0")) {
      const fault = typeof text === "string" ? "holds the character U+0000" : "is not a string";
      throw new FeedError(`Element ${index} of the input '${input.name}' ${fault}.`);
    }
    // A code unit takes at most three bytes.
    nBytes += POINTER_BYTES + 3 * text.length + 1;
  }
  return nBytes;
}
