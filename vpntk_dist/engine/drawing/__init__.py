"""From a model to a synthetic set: sampling, the files of a set, and its card."""
