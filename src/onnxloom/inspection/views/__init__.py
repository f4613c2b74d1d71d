"""A model as it is written: its summary, text, picture, script and protobuf."""
