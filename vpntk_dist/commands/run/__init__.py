"""`run` and `demo`, and the chain of steps that `sweep` and `compare` share with them."""
