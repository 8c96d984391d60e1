"""`compile`: from a call to the program that runs it."""
