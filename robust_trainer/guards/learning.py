"""The guard that names weights which the first updates pass by, and settings under which they can't learn."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from ..checkpoints import weights
from ..compat.overrides import overrides
from ..engines.tensors import innermost, local, norms, plain_name, spread_sample
from ..formats import Part
from ..session import Session
from ..step.runner import Skip, StepStats
from .base import Boundary, Guard

UPDATES = 3  # Half of a LoRA adapter has no gradient in the first, and not every batch reaches every layer.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_EXPERT = re.compile(r"(?<=expert)(s?[._])\d+")
_TOWER = re.compile(r"((?:vision|visual|audio)\w*)\..*")
_UNSEEN_GRADIENT = 1e-4  # Assumed where the engine hides it.
_TELLING_RATE = 1e-6  # At which any optimizer changes some float32 weight.


def _checksum(weight: torch.Tensor) -> torch.Tensor:
    """The sum of its bits, for what a sample would miss: a batch moves only a few rows of an embedding."""
    bits = local(weight).detach().view(_INTEGERS[local(weight).element_size()])
    return bits.sum(dtype=bits.dtype)  # It wraps around. A wider sum would first make a wider copy.


def _rate_of(group: dict[str, float | None]) -> float:
    """A schedule-free optimizer warms up by itself, and Adafactor may have no rate."""
    rate = group.get("scheduled_lr", group.get("lr"))
    return 1.0 if rate is None else float(rate)


def _listed(names: Iterable[str]) -> str:
    names = list(map(plain_name, names))
    return ", ".join(names if len(names) <= 6 else [*names[:4], "...", names[-1]])


class _Seen(NamedTuple):
    """What one rank has seen of the trainable tensors, by their names."""

    names: list[str]
    graded: set[str]
    moved: set[str]
    stuck: list[str]  # Those that should have moved.
    is_telling: bool  # Whether it proves a fault if none has moved.


class Learning(Guard):
    """Watches the first updates of each attempt that have a learning rate. Afterwards it costs nothing."""

    name = "steps"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._updates = 0
        self._idle_updates = 0  # Those with a learning rate of 0.
        self._flat_updates = 0  # Those without any gradient, which a loss like GRPO's or a hinge may well have.
        self._is_done = False
        self._makes_schedule = False
        self._before: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}  # A sample of each weight, and its checksum.
        self._gradients: dict[str, float] = {}  # The largest root mean square of each.
        self._rates: dict[torch.Tensor, float] = {}
        self._judged: set[str] = set()

    def before_train(self) -> None:
        self._makes_schedule = self.adapter.makes_schedule and not overrides(self.trainer, "create_scheduler")

    def on_train_begin(self) -> None:
        args = self.trainer.args
        steps = self.trainer.state.max_steps
        warms_up = self._makes_schedule and args.lr_scheduler_type not in ("constant", "reduce_lr_on_plateau", "greedy")
        if warms_up and (warm_up := args.get_warmup_steps(steps)) > steps:
            message = (
                f"The warm-up takes {warm_up:,} steps and the run only {steps:,}, so the learning rate reaches at most "
                f"{steps / warm_up:.0%} of {args.learning_rate:g}. Shorten the warm-up, or give it as a ratio."
            )
            self.findings.add("long_warm_up", message)

    def before_update(self, stats: StepStats, skip: Skip | None) -> None:
        if self._is_done:
            self.leave(Guard.before_update)
        if self._is_done or skip or stats.is_scalers_own_skip:
            return
        groups = innermost(self.trainer.optimizer).param_groups
        rates = [_rate_of(group) for group in groups]
        if not any(rates):
            self._idle_updates += 1
            return
        if stats.norm == 0 and not self.session.task.knows_loss:
            self._flat_updates += 1
            return
        watched = weights.trainable(self.trainer.model)
        if not self._updates:
            held = {
                name: weight for name, weight in watched.items() if local(weight).numel() and not local(weight).is_meta
            }
            self._before = {
                name: (spread_sample(weight), _checksum(weight))
                for name, weight in held.items()
                if weight.is_floating_point()
            }
        self._updates += 1
        for group, rate in zip(groups, rates, strict=True):
            self._rates.update({weight: max(rate, self._rates.get(weight, 0.0)) for weight in group["params"]})
        graded = {
            name: weight.grad
            for name, weight in watched.items()
            if weight.grad is not None and local(weight.grad).numel()
        }
        found = [norm.to(self.trainer.args.device, torch.float32) for norm in norms(graded.values())]
        for name, norm in zip(graded, torch.stack(found).tolist() if found else (), strict=True):
            self._gradients[name] = max(norm / graded[name].numel() ** 0.5, self._gradients.get(name, 0.0))

    def before_log_save_evaluate(self, boundary: Boundary) -> None:
        if self._updates >= UPDATES and not self._is_done:
            self._judge()
        elif self._is_done and boundary.ends_epoch and not self.session.engine.is_sharded:
            self._report_thawed()

    def on_rollback(self, parts: Mapping[str, Part]) -> None:
        """It may have undone the updates that were watched, so the watch begins again."""
        self._updates = 0
        self._gradients = {}
        self._rates = {}

    def _report_thawed(self) -> None:
        held = {weight for group in innermost(self.trainer.optimizer).param_groups for weight in group["params"]}
        learning = weights.trainable(self.trainer.model)
        left_out = [name for name, weight in learning.items() if weight not in held and name not in self._judged]
        if left_out and len(left_out) < len(learning):
            message = (
                f"{len(left_out)} of {len(learning)} trainable tensors did not move, as they were thawed after the "
                f"optimizer was built: {_listed(left_out)}. Give them to it with add_param_group."
            )
            self.findings.add("not_moved", message, certain=False)

    def on_train_end(self) -> None:
        if self._idle_updates > 1 and self._idle_updates == self.trainer.state.global_step:
            message = "The learning rate was 0 in every step, so nothing was learned. Check it and its schedule."
            self.findings.add("no_learning_rate", message)
        if self._flat_updates >= UPDATES and not (self._updates or self._is_done or self.session.start):
            message = "The gradient was 0 in every step, so nothing was learned. Check the loss, and any rewards."
            self.findings.add("not_moved", message, certain=False)
        if self._updates and not self._is_done and not self.trainer.state.best_model_checkpoint:
            self._judge()

    def _judge(self) -> None:
        self._is_done = True
        before = self._before
        self._before = {}
        now = {name: weight for name, weight in weights.trainable(self.trainer.model).items() if name in before}
        self._judged = set(now)
        moved = {
            name
            for name, weight in now.items()
            if not (
                torch.equal(spread_sample(weight), before[name][0]) and torch.equal(_checksum(weight), before[name][1])
            )
        }
        # A zero in the only update proves nothing. Nor does one under another loss, as a bias cancels in a margin.
        may_be_zero = self._updates == 1 or not self.session.task.knows_loss
        graded = {name for name, size in self._gradients.items() if size or may_be_zero}
        stuck = [
            name for name in now if name not in moved and self._should_have_moved(name, now[name], before[name][0])
        ]
        is_telling = bool(stuck) or self._rules_out_rounding(now.values())
        everyone = self.session.ranks.gather(_Seen(list(now), graded, moved, stuck, is_telling))
        names = list(dict.fromkeys(name for seen in everyone for name in seen.names))
        graded = {name for seen in everyone for name in seen.graded}
        moved = {name for seen in everyone for name in seen.moved}
        if names and not moved and self._updates >= UPDATES and any(seen.is_telling for seen in everyone):
            message = (
                f"None of the {len(names)} trainable tensors moved in {self._updates} updates with a learning rate, so "
                "nothing is learned. See that the optimizer holds this model's weights, and that the loss depends on "
                "them."
            )
            self.findings.add("not_moved", message)
        self._report_idle(names, graded, moved, {name for seen in everyone for name in seen.stuck})
        self._rates = {}

    def _rules_out_rounding(self, held: Iterable[torch.Tensor]) -> bool:
        """Whether weights that stand still can't be put down to updates that are too small, as in a warm-up."""
        if self.session.engine.is_sharded:  # A rank sees only some of the gradients.
            return False
        has_only_zeros = bool(self._gradients) and not any(self._gradients.values())
        is_wide = all(weight.element_size() >= 4 for weight in held)
        return has_only_zeros or (is_wide and max(self._rates.values(), default=0.0) >= _TELLING_RATE)

    def _should_have_moved(self, name: str, weight: torch.Tensor, sample: torch.Tensor) -> bool:
        """Whether even plain SGD would have changed it, or else the optimizer doesn't hold it."""
        is_hidden = self.session.engine.updates_in_backward or self._rates.keys().isdisjoint(
            self.trainer.model.parameters()
        )
        rate = max(self._rates.values(), default=0.0) if is_hidden else self._rates.get(weight)
        if not rate:
            return not is_hidden
        step = rate * min(self._gradients.get(name, _UNSEEN_GRADIENT), 1.0)
        is_provable = name in self._gradients or self._updates > 1
        return is_provable and step > 16 * torch.finfo(sample.dtype).eps * float(sample.abs().max()) and step > 0

    def _report_idle(self, names: list[str], graded: set[str], moved: set[str], stuck: set[str]) -> None:
        def families(chosen: set[str]) -> set[str]:
            """A router may pass an expert by for long, and an encoder's last layers are often unused by design."""
            return {_TOWER.sub(r"\1", _EXPERT.sub(r"\1", name)) for name in chosen}

        def without(chosen: set[str]) -> list[str]:
            return [name for name in names if not families({name}) & chosen]

        within = f"in the first {self._updates} updates" if self._updates > 1 else "in the first update"
        is_visible = graded and not self.session.engine.updates_in_backward
        idle = without(families(graded)) if is_visible else []
        if idle:
            message = (
                f"{len(idle)} of {len(names)} trainable tensors got no gradient {within}: {_listed(idle)}. Either the "
                "data never reaches them, so freeze them; or the graph is cut, as by reentrant gradient checkpointing "
                "above frozen embeddings, so set use_reentrant=False or call model.enable_input_require_grads()."
            )
            self.findings.add("no_gradient", message, certain=False)
        if still := [name for name in without(families(moved)) if name in stuck and name not in idle]:
            message = (
                f"{len(still)} of {len(names)} trainable tensors did not move {within}: {_listed(still)}. Give them to "
                "the optimizer with a learning rate above 0 and see that a gradient reaches them, or freeze them."
            )
            self.findings.add("not_moved", message, certain=False)
