"""The rows whose result depends on float32 rounding."""
