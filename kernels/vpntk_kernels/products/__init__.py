"""Matrix products grouped by class."""
