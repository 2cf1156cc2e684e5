"""Rival methods, for comparison.

Those in `embeddings` are presets. The others read the private images at every step, and only `compare` runs them. Each
may touch private rows only to compute a bounded value, which it hands to its `Mechanism` for noise.
"""
