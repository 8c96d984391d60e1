"""The rules of a `derive=True` operator, from a trace of its body."""
