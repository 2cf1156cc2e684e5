"""What every sum does with its rows: their norms, and their grouping by class."""
