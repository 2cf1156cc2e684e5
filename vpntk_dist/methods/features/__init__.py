"""Feature vectors from one Gaussian for each class."""
