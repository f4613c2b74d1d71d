"""Shape rules of the ai.onnx.ml operators."""
