"""Writing text with a decoder: its configuration, its feeds, sampling, and its tokenizer."""
