// Makes an instance of the code, with the weights in its memory.

import { OnnxLoomError } from "./errors.js";
import { opened } from "./files.js";
import { model } from "./model.js";

const IDENTITY_BYTES = 8;
// For each level, an instruction that only it has, and how many vectors that takes.
const PROBES = { simd128: [[0xfd, 0x62], 1], relaxed: [[0xfd, 0x85, 0x02], 3] };

/** Whether the engine accepts a module of one function that holds the level's instruction. */
function supports(level) {
  const [instruction, nOperands] = PROBES[level];
  const zeros = [0x41, 0x00, 0xfd, 0x0f];
  const body = [0x00, ...Array(nOperands).fill(zeros).flat(), ...instruction, 0x1a, 0x0b];
  const header = [0x00, 0x61, 0x73, 0x6d, 1, 0, 0, 0];
  const declarations = [1, 4, 1, 0x60, 0, 0, 3, 2, 1, 0];
  const code = [10, body.length + 2, 1, body.length, ...body];
  return globalThis.WebAssembly?.validate(Uint8Array.from([...header, ...declarations, ...code]));
}

function mismatch(file) {
  return new OnnxLoomError(`Cannot use ${file}: the file is cut short, or is not the one that came in this package.`);
}

export async function load({ code, weights, onProgress }) {
  const best = model.code.findLast(({ level }) => supports(level));
  if (!best) throw new OnnxLoomError("The model needs WebAssembly with SIMD, which this browser or runtime lacks.");
  const codeFile = code instanceof WebAssembly.Module ? undefined : opened(code ?? best.url(), "the code");
  const weightsFile = opened(weights ?? model.weights.url(), "the weights");
  const progress = { loaded: 0, total: (codeFile ? best.bytes : 0) + model.weights.bytes };
  const report = (part) => {
    progress.loaded += part.length;
    onProgress?.({ loaded: Math.min(progress.loaded, progress.total), total: progress.total });
  };

  if (codeFile) {
    const parts = [];
    await codeFile.read((part) => {
      parts.push(part);
      report(part);
    });
    code = await new Blob(parts).arrayBuffer();
    // The code that was given may be another level's.
    progress.total = code.byteLength + model.weights.bytes;
  }
  const exports = await instantiated(code, codeFile?.name ?? "the code");
  await fillWeights(exports, weightsFile, report);
  if (!exports.open()) throw new OnnxLoomError("There is no memory for the model.");
  return exports;
}

async function instantiated(code, file) {
  const seed = () => BigInt(Math.floor(Math.random() * Number.MAX_SAFE_INTEGER));
  let instance;
  try {
    const module = code instanceof WebAssembly.Module ? code : await WebAssembly.compile(code);
    instance = await WebAssembly.instantiate(module, { host: { seed } });
  } catch (cause) {
    const what = cause instanceof RangeError ? "There is no memory for the model" : `Cannot use ${file}`;
    throw new OnnxLoomError(`${what}: ${cause.message}`, { cause });
  }
  if (instance.exports.identity?.() !== model.identity) throw mismatch(file);
  instance.exports._initialize();
  return instance.exports;
}

/** Each part goes straight to its place. The file ends with the package's identity. */
async function fillWeights(exports, file, report) {
  const room = new Uint8Array(exports.memory.buffer, exports.weights() >>> 0, model.weights.bytes);
  let filled = 0;
  await file.read((part) => {
    if (filled + part.length > room.length) throw mismatch(file.name);
    room.set(part, filled);
    filled += part.length;
    report(part);
  });
  const end = new DataView(room.buffer, room.byteOffset + room.length - IDENTITY_BYTES);
  if (filled < room.length || end.getBigInt64(0, true) !== model.identity) throw mismatch(file.name);
}
