"""Timing each step's candidates on this machine, and keeping the choices."""
