"""Emitting the IR of a product."""
