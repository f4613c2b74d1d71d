import type { Feeds, Results } from "./model.js";
import { Tensor } from "./tensor.js";

export { Tensor };
export type { Feeds, Results };
export type { TensorData, TensorType } from "./tensor.js";

/** A file's bytes, or its URL. In Node a string may be a path too. */
export type Source = ArrayBuffer | ArrayBufferView | URL | string;

export interface CreateOptions {
  /** One of the package's `.wasm` files. By default, the best that this engine can run. */
  code?: Source | WebAssembly.Module;
  /** The package's `weights.bin`. */
  weights?: Source;
  /** Called as the files arrive, with counts of bytes. */
  onProgress?: (progress: { loaded: number; total: number }) => void;
}

export interface ValueMetadata {
  readonly name: string;
  readonly isTensor: true;
  readonly type: string;
  /** A size that varies is a name, or "?". */
  readonly shape: readonly (number | string)[];
  /** What the columns of a classifier's probabilities stand for, if the model lists them. */
  readonly classes?: readonly (number | string)[];
}

/** A column for each output, or for each of its classes. An integer too large for a number is a bigint. */
export type Scores = Record<string, number | string | boolean | bigint>;

export class InferenceSession {
  private constructor();
  static create(options?: CreateOptions): Promise<InferenceSession>;
  readonly inputNames: readonly (keyof Feeds)[];
  readonly outputNames: readonly (keyof Results)[];
  readonly inputMetadata: readonly ValueMetadata[];
  readonly outputMetadata: readonly ValueMetadata[];
  /** Computes only the outputs named. */
  run<Name extends keyof Results>(
    feeds: Feeds,
    fetches: readonly Name[] | { [Own in Name]: Results[Own] | null },
    options?: object,
  ): Promise<Pick<Results, Name>>;
  /** Runs on the calling thread. onnxruntime-web's `options` are accepted, and change nothing. */
  run(feeds: Feeds, options?: object): Promise<Results>;
  /** Takes rows by column name, with the table's own values, and gives a row of results for each. */
  score(records: readonly object[]): Promise<Scores[]>;
  score(record: object): Promise<Scores>;
  /** Lets go of the weights, and of the memory of its runs. */
  release(): Promise<void>;
}

/** The session cannot be made or used. */
export class OnnxLoomError extends Error {}
/** What was fed, or asked for, does not fit the model. */
export class FeedError extends OnnxLoomError {}
/** A node cannot take the values that reached it, or memory has run out. */
export class RunError extends OnnxLoomError {}

declare const all: {
  FeedError: typeof FeedError;
  InferenceSession: typeof InferenceSession;
  OnnxLoomError: typeof OnnxLoomError;
  RunError: typeof RunError;
  Tensor: typeof Tensor;
};
export default all;
