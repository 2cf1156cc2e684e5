"""Sums of powers along each row, from which every norm is taken."""
