"""Grids of experiments that share their releases."""
