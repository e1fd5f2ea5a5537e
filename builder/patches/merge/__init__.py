"""Carrying patches to another upstream, with the merges that git does not make."""
