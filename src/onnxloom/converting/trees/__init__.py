"""The trees of each training library, read into one form, and the one way to write them."""
