"""The project's own benchmarks and model checks. They run from a checkout, and are not in the wheel."""
