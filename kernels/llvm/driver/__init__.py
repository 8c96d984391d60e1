"""Drivers: the generated code of loops and branches."""
