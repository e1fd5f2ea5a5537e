"""A series of patches: parsing, applying, editing and merging it."""
