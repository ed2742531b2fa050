"""Saves checkpoints that are whole or absent, and resumes exactly from them."""
