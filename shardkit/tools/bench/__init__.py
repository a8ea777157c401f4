"""`shardkit bench`: what limits the rate at which a dataset, or an unconverted source, can be read."""
