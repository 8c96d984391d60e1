"""The operators that passes make of several others, and the built-in fusion patterns."""
