"""The only code that knows a version of transformers, trl, accelerate or an engine."""
