"""Writes a fitted estimator as a graph. It imports no training library, and knows each step by its class name."""
