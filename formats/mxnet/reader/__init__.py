"""From a checkpoint's files to a function that `compile` can trace."""
