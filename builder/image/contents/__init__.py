"""One module for each kind of thing that dayzero puts into an image."""
