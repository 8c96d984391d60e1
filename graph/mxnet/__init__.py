"""MXNet checkpoints."""
