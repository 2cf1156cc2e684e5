"""`compare`: several methods on one set of images."""
