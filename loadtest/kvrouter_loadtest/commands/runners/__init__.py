"""What the larger commands do once their flags are read. Only then are these imported."""
