"""Conversion: the plan, one shard's writer, and the job."""
