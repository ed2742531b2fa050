"""A mark is everything beside the weights and the optimizer that makes one moment of a run repeatable.

One is taken at every step, so that a failure at any later point can still save that step exactly.
"""

from typing import Any

from transformers import EarlyStoppingCallback

from .. import randomness
from ..compat import token_counts

Mark = dict[str, Any]

_STATE_COUNTERS = ("total_flos", "num_input_tokens_seen", "best_metric", "best_global_step")
_TRAINER_COUNTERS = ("current_flos", "_globalstep_last_logged")


def early_stoppers(trainer: Any) -> list[Any]:
    return [one for one in trainer.callback_handler.callbacks if isinstance(one, EarlyStoppingCallback)]


class Marks:
    def __init__(self, trainer: Any, parts: dict[str, Any]) -> None:
        """``parts`` are the guards with a ``state_dict`` and a ``load_state_dict``."""
        self._trainer = trainer
        self._parts = parts

    def take(self, **details: Any) -> Mark:
        trainer, state = self._trainer, self._trainer.state
        return {
            "step": state.global_step,
            "random": randomness.capture(trainer.data_collator),
            "history": len(state.log_history),
            "log": trainer._log_file.place(),
            "state": {name: getattr(state, name) for name in _STATE_COUNTERS if hasattr(state, name)},
            "trainer": {name: getattr(trainer, name) for name in _TRAINER_COUNTERS},
            "metrics": token_counts.running_metrics(trainer),
            "patience": [one.early_stopping_patience_counter for one in early_stoppers(trainer)],
            "parts": {name: part.state_dict() for name, part in self._parts.items()},
            **details,
        }

    def restore(self, mark: Mark) -> None:
        """All but the random state and the data position, which have to be restored together."""
        trainer = self._trainer
        for owner, values in ((trainer.state, mark["state"]), (trainer, mark["trainer"])):
            for name, value in values.items():
                if hasattr(owner, name):
                    setattr(owner, name, value)
        token_counts.restore_running_metrics(trainer, mark["metrics"])
        for stopper, counter in zip(early_stoppers(trainer), mark["patience"], strict=False):
            stopper.early_stopping_patience_counter = counter
        for name, saved in mark["parts"].items():
            if name in self._parts:
                self._parts[name].load_state_dict(saved)
