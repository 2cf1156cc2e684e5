"""What all methods share: rounds, the private pass, general views, extractors, the training loop and sampling."""
