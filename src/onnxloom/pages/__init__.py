"""What the offline pages share: their file, their search and their state."""
