"""The immutable in-memory graph, and protobuf in and out."""
