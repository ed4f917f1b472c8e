"""Flags that several commands share. Imports stay light here, so that `--help` is quick."""
