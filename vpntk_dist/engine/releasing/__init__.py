"""From shards to a release: decoding, the private pass, its rounds and its job."""
