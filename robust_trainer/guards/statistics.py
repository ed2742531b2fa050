"""The guard that keeps a skipped step from spoiling what a forward pass itself updates, such as BatchNorm's means."""

import torch

from ..compat.libraries import is_from_libraries
from ..session import Session
from ..step.isolation import LARGEST_COPIED
from ..step.runner import Skip, StepStats
from .base import Guard


class RunningStatistics(Guard):
    """Copies such buffers before each step. If it is skipped, the values that it left not finite are put back."""

    name = "steps"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._holders: list[torch.nn.Module] = []
        self._copies: list[tuple[torch.nn.Module, str, torch.Tensor]] = []

    def on_train_begin(self) -> None:
        with_buffers = [module for module in self.trainer.model.modules() if list(module.buffers(recurse=False))]
        self._holders = [
            module
            for module in with_buffers
            if getattr(module, "track_running_stats", False) or not is_from_libraries(type(module).forward)
        ]

    def on_micro_batch(self) -> None:
        if not self._holders:
            self.leave(Guard.on_micro_batch, Guard.before_update)
        if self.session.runner.window:
            return
        self._copies = [
            (module, name, buffer.detach().clone())
            for module in self._holders
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.is_floating_point() and buffer.element_size() > 1 and buffer.numel() <= LARGEST_COPIED
        ]

    def before_update(self, stats: StepStats, skip: Skip | None) -> None:
        if skip is None:
            return
        for module, name, before in self._copies:
            buffer = getattr(module, name)
            if buffer is not None and buffer.shape == before.shape:
                buffer.data.copy_(torch.where(buffer.isfinite(), buffer.detach(), before))
