"""Making regions of a function's loops and branches."""
