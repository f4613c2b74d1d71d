// A model that onnxloom has compiled. `index.d.ts` describes what this exports.

import { FeedError, OnnxLoomError, RunError, listed } from "./errors.js";
import { Host } from "./host.js";
import { load } from "./load.js";
import { model } from "./model.js";
import { scored } from "./records.js";
import { Tensor } from "./tensor.js";

export { FeedError, OnnxLoomError, RunError, Tensor };

const inputNames = Object.freeze(model.inputs.map(({ name }) => name));
const outputNames = Object.freeze(model.outputs.map(({ name }) => name));

export class InferenceSession {
  #host;
  inputNames = inputNames;
  outputNames = outputNames;
  inputMetadata = model.inputs.map(metadataOf);
  outputMetadata = model.outputs.map(metadataOf);

  constructor(host) {
    if (!(host instanceof Host)) throw new OnnxLoomError("A session comes from `await InferenceSession.create()`.");
    this.#host = host;
  }

  static async create(options = {}) {
    if (Object.prototype.toString.call(options) !== "[object Object]") {
      throw new OnnxLoomError("The package holds the model, so `create` takes only { code, weights, onProgress }.");
    }
    return new InferenceSession(new Host(await load(options)));
  }

  async run(feeds, fetches) {
    const host = this.#host;
    if (!host) throw new OnnxLoomError("The session has been released.");
    const targets = targetsOf(fetches);
    checkNames(feeds);
    model.inputs.forEach((input, position) => {
      if (input.isRead) host.feed(position, input, checkedFeed(input, feeds));
    });
    host.run(outputNames.map((name) => targets.has(name)));
    const results = [];
    for (const [name, target] of targets) {
      const position = outputNames.indexOf(name);
      const result = host.result(position, model.outputs[position]);
      results.push([name, target ? filled(target, result, name) : result]);
    }
    return Object.fromEntries(results);
  }

  async score(records) {
    const run = (feeds) => this.run(feeds);
    return Array.isArray(records) ? scored(records, run) : (await scored([records], run))[0];
  }

  async release() {
    this.#host = undefined;
  }
}

export default { FeedError, InferenceSession, OnnxLoomError, RunError, Tensor };

function metadataOf({ name, type, shape, classes }) {
  return { name, isTensor: true, type, shape: [...shape], ...(classes && { classes: [...classes] }) };
}

/** The outputs to compute, each with the caller's tensor for it, if any. An object that names none is run's options. */
function targetsOf(fetches) {
  if (Array.isArray(fetches)) {
    const unknown = fetches.filter((name) => !outputNames.includes(name));
    if (unknown.length) {
      throw new FeedError(`The model has no output ${listed(unknown)}. Its outputs are ${listed(outputNames)}.`);
    }
    return new Map(fetches.map((name) => [name, null]));
  }
  const named = outputNames.filter((name) => fetches && Object.hasOwn(fetches, name));
  return new Map(named.length ? named.map((name) => [name, fetches[name]]) : outputNames.map((name) => [name, null]));
}

function checkNames(feeds) {
  if (typeof feeds !== "object" || feeds === null || Array.isArray(feeds) || feeds instanceof Tensor) {
    throw new FeedError(`The feeds must be an object with a Tensor for each of ${listed(inputNames)}.`);
  }
  const unknown = Object.keys(feeds).filter((name) => !inputNames.includes(name));
  if (unknown.length) {
    throw new FeedError(`The model has no input ${listed(unknown)}. Its inputs are ${listed(inputNames)}.`);
  }
}

function checkedFeed(input, feeds) {
  const refusal = (got) => new FeedError(`The input '${input.name}' expects ${typeText(input.type, input.shape)}, ${got}.`);
  const feed = Object.hasOwn(feeds, input.name) ? feeds[input.name] : undefined;
  if (feed === undefined) throw refusal("and no value is fed for it");
  if (typeof feed?.type !== "string" || !feed.dims) throw refusal("and got a value that is no Tensor");
  // It may be another library's, or have been changed or sent from another thread since it was made.
  const tensor = new Tensor(feed.type, feed.data, feed.dims);
  // Code written for onnxruntime, which checks no shape against a scalar's, often feeds one as a vector.
  if (!input.shape.length && tensor.size === 1) tensor.dims = [];
  if (tensor.type !== input.type || tensor.dims.length !== input.shape.length) {
    throw refusal(`and got ${typeText(tensor.type, tensor.dims)}`);
  }
  return tensor;
}

function filled(target, result, name) {
  const [made, given] = [result, target].map(({ type, dims }) => typeText(type, dims ?? []));
  if (made !== given) throw new FeedError(`The output '${name}' is ${made}, and the tensor given for it is ${given}.`);
  if (result.type === "string") result.data.forEach((text, index) => (target.data[index] = text));
  else new result.data.constructor(target.data.buffer, target.data.byteOffset, result.size).set(result.data);
  return target;
}

function typeText(type, shape) {
  return `${type}[${shape.join(", ")}]`;
}
