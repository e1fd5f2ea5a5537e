"""Runs in Quark's interpreter, and imports nothing of dayzero's."""
