"""Adapts the package to the installed versions of transformers, trl, accelerate and the engines.

No other code knows a version.
"""
