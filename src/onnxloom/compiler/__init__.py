"""From a graph to an executable. It depends on the model and the target, and never sees an address."""
