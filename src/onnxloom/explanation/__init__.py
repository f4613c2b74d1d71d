"""Shapley values of a model's predictions, by the columns of its inputs."""
