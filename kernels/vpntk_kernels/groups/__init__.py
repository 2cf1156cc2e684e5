"""Rows grouped by class, for the sums that several operations take."""
