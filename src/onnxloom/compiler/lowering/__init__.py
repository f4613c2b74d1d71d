"""From ONNX nodes to formulas over indices. A file holds the rules of one family."""
