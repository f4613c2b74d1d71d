"""What operators mean at each version: schemas, registries and function bodies."""
