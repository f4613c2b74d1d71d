"""One module a command. Each has a function `command`, and imports what it needs only when it runs."""
