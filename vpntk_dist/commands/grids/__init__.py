"""`sweep`, `compare` and `bench utility`. Each lists its cells, gives them to `runner`, and tabulates their scores."""
