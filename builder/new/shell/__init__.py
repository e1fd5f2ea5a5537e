"""Reading a script as bash would run it, with nothing run. What only a run could tell is marked as not known."""
