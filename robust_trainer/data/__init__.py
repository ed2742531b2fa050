"""Reads teams' data files into the shapes that trl trains on."""

from .load import load_folder, load_sft_dataset, load_split
from .shards import is_data_file

__all__ = ["is_data_file", "load_folder", "load_sft_dataset", "load_split"]
