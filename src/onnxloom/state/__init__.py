"""State that stays between runs: which values it is, how a graph updates it in place, and the stream that holds it."""
