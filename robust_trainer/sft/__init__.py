"""What is particular to supervised fine-tuning: its batches, and the checks on its rows."""
