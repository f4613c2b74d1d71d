"""From the graph of a loss to trained weights: steps, the devices that take them, epochs, and their state."""
