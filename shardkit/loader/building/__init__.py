"""Building batches from planned reads, with or without a transform."""
