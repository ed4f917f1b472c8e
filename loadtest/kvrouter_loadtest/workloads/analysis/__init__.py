"""What a trace asks of a fleet."""
