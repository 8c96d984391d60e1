"""Finding a function's syntax tree, and compiling changed copies of it."""
