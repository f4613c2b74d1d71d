"""Holds an exported model to the estimator that it came from. No training library is imported here."""
