"""The forms in which `export` writes a classifier, and the README that shows how to run each."""
