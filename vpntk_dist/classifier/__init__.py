"""The classifier: a linear classifier that is trained privately, in rounds, and is part of the release."""
