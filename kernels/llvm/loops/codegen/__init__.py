"""Emitting the IR of a loop."""
