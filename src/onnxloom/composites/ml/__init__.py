"""The operators of ai.onnx.ml, and CDist, as standard ones, which can be fused, differentiated and widened."""
