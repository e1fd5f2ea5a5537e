"""Releasing an image: whether its reports meet its requirements, its evidence, and publishing and verifying it."""
