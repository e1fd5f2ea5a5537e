"""The recipes between the good end and the bad one, and how each is built."""
