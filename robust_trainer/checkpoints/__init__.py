"""Checkpoints that are whole or absent, and exact resumption from them."""
