"""What one run did: its values and its time."""
