"""Fetching what a recipe names: source trees, wheels, base images and models."""
