"""What came of a run: its measures, and how they are shown and saved."""
