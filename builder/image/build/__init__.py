"""From a recipe to an image: the lock, the stages, and the layer and source methods."""
