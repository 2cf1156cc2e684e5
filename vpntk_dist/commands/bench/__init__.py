"""Benchmarks of the kernels, the private pass and prompt training, each beside its peers."""
