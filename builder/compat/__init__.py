"""Keeps programs that were written against an earlier release working. No feature imports it."""
