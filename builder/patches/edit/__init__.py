"""Editing a series as git commits, and importing patches into it."""
