"""The parts of ``fast_steps``: planning a step's passes anew, scoring them, and the trial that allows it."""
