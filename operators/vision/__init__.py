"""Operators that resize images, and those on the boxes of object detectors."""
