"""Where a trainer is in its work."""

from enum import Enum, auto


class Phase(Enum):
    """The part of ``train()`` that is under way.

    An exception leaves the phase as it was, which tells the ending what can still be saved.
    """

    IDLE = auto()
    PREPARING = auto()  # In train(), before upstream's is called.
    TRAINING = auto()  # In upstream's loop, and in none of the next five.
    MICRO_BATCH = auto()
    UPDATE = auto()  # From the decision on the update until its resume point is taken.
    BOUNDARY = auto()  # Logging, evaluating and saving, after a step or an epoch.
    ROLLBACK = auto()
    EPOCH_END = auto()
    ENDING = auto()  # After an exception or a signal.
