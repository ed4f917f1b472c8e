"""Checks of the engine model against real engines. Run each with `./run check-model NAME`."""
