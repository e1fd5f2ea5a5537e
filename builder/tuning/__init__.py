"""`dayzero tables`: every kind of tuned table, held against the shapes that a model really looks up."""
