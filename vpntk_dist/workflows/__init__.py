"""Commands that join the steps, or look at what they wrote."""
