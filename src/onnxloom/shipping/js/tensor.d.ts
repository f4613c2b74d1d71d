/** The array that holds each type. A 16-bit float is its bits. */
export interface TensorData {
  float32: Float32Array;
  float64: Float64Array;
  int8: Int8Array;
  uint8: Uint8Array;
  int16: Int16Array;
  uint16: Uint16Array;
  int32: Int32Array;
  uint32: Uint32Array;
  int64: BigInt64Array;
  uint64: BigUint64Array;
  bool: Uint8Array;
  float16: Uint16Array;
  bfloat16: Uint16Array;
  string: string[];
}

export type TensorType = keyof TensorData;

type Items<Type> = readonly (Type extends "string" ? string : number | bigint | boolean)[];
type PlainType = Exclude<TensorType, "bool" | "float16" | "bfloat16">;
type TypeOf<Data> = { [Type in PlainType]: Data extends TensorData[Type] ? Type : never }[PlainType];

export interface Tensor<Type extends TensorType = TensorType> {
  readonly type: Type;
  readonly data: TensorData[Type];
  readonly dims: readonly number[];
  readonly size: number;
  readonly location: "cpu";
  getData(): Promise<TensorData[Type]>;
  reshape(dims: readonly number[]): Tensor<Type>;
  dispose(): void;
}

export const Tensor: {
  new <Type extends TensorType>(type: Type, data: TensorData[Type] | Items<Type>, dims?: readonly number[]): Tensor<Type>;
  new <Data extends TensorData[PlainType]>(data: Data, dims?: readonly number[]): Tensor<TypeOf<Data>>;
  new (data: readonly boolean[], dims?: readonly number[]): Tensor<"bool">;
};
