"""From a region to the script of its driver."""
