"""Emitting a driver."""
