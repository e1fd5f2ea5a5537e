"""What is kept about an image: build records and reports in the cache, and evidence in a registry."""
