"""Two engines, two models, or a model and saved answers, side by side."""
