"""Drafting a recipe for a model, from its audit."""
