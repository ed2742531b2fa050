"""Tests of saving and resuming."""
