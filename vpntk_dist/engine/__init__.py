"""What all methods share. The modules here are what a method builds on: extractors, signals, views and prompts.

Three folders follow the data: `releasing`, `fitting` and `drawing`.
"""
