"""Writes every logged row to ``trainer_log.jsonl``, whatever becomes of the callbacks."""

from transformers import TrainerState

from ..compat.hooks import Handler, Hook, Original
from ..phase import Phase
from .base import Guard


class LogRows(Guard):
    """Hands each logged row to the session's ``LogFile``, before any callback sees it."""

    name = "log_file"
    lasting = True

    def hooks(self) -> dict[Hook, Handler]:
        return {Hook.ON_LOG: self._write}

    def _write(
        self,
        on_log: Original,
        args: object,
        state: TrainerState,
        control: object,
        logs: dict[str, object],
        **kwargs: object,
    ) -> object:
        self.session.log_file.write(state.global_step, state.max_steps, logs)
        if self.session.phase is Phase.IDLE:
            self.session.log_file.flush()
        return on_log(args, state, control, logs, **kwargs)

    def on_train_begin(self) -> None:
        state = self.trainer.state
        if state.global_step and not self.session.options.enabled("checkpoints"):  # That guard knows the exact place.
            self.session.log_file.go_back(None, state.log_history, state.max_steps)
