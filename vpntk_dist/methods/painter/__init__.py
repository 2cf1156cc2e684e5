"""A prompt network that paints each class from its style, its layout and the moments of its parts."""
