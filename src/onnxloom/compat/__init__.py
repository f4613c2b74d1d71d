"""onnxruntime's interface: its options, values and bindings, and the methods that it adds to a session."""
