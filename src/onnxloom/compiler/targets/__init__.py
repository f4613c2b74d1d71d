"""What differs from one processor to another. Nothing else names an instruction set."""
