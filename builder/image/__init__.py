"""Making an image: surveying a base, and turning a recipe into layers on it."""
