"""Fusion: patterns as data, one matcher for all of them, and the built-in patterns."""
