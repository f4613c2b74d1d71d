"""What a model holds: its weights and their roles, its scores and labels, and how new weights go back in."""
