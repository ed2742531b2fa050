"""Deals the micro-batches that a run's first ranks would have got to another number of ranks."""
