"""What the gate must show before an image is released. The image carries it as a label."""
