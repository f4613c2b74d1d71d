"""The trees of each training library, read into one form."""
