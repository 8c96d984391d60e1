"""Running a user's function on a copy of the world around it.

The function's own code runs, but its globals, cells, containers, objects and classes are copies,
which are made as it reaches them. So each read from outside and each store is known, and a call
is either followed, known to be pure, or seen before it has run.
"""
