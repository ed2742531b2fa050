"""Reads teams' data files into the shapes that trl trains on."""

from .load import check_folder, load_folder, load_sft_dataset, load_split
from .shards import is_data_file, is_saved_dataset

__all__ = ["check_folder", "is_data_file", "is_saved_dataset", "load_folder", "load_sft_dataset", "load_split"]
