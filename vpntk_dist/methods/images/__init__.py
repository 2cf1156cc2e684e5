"""What each class looks like: a Gaussian over styles and layouts, released in rounds beside the classifier."""
