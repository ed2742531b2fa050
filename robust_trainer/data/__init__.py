"""Data files as teams have them, read into the shapes that trl trains on."""

from .load import is_data_file, load_sft_dataset

__all__ = ["is_data_file", "load_sft_dataset"]
