"""From a release to a model: estimates from noisy sums, the training loop and its engines."""
