"""From a seed to a combination of options, habits and faults."""

import dataclasses
import random

OVERRIDES = ("compute_loss", "training_step", "log", "create_optimizer", "_save_checkpoint", "_get_train_sampler")
NOISY_EVENTS = ("on_epoch_begin", "on_step_begin", "on_step_end", "on_log", "on_evaluate", "on_save", "on_epoch_end")
CURES = ("eos_never_trained", "double_bos", "updates_round_away", "unsaved_weights", "tied_head_parted")


@dataclasses.dataclass
class Draw:
    """``faults`` are kinds. Their moments are drawn later, from those that the unbroken run turns out to have."""

    seed: int
    rows: int = 12
    batch: int = 2
    accumulation: int = 1
    steps: int = -1
    epochs: float = 3.0
    logging_steps: int = 1
    saves: int | str = "no"
    evaluation: int | str = "no"
    limit: int | None = None
    best: bool = False
    patience: int = 0
    background: bool = False
    optimizer: str = "adamw_torch"
    scheduler: str = "linear"
    warmup: int = 0
    clips: bool = True
    bfloat16: bool = False
    lora: bool = False
    dropout: bool = False
    packing: bool = False
    stream: bool = False
    random_collator: bool = False
    workers: int = 0
    persistent: bool = False
    overrides: tuple[str, ...] = ()
    draws_in: str = ""
    writes_on_save: bool = False
    registers: bool = False
    steers: str = ""  # How the collator depends on the registered state.
    fast: bool = False
    mirror: bool = False  # Then the disk is lost after some faults.
    rolls_back: bool = False
    cure: str = ""  # The finding that the set-up is given.
    mount: str = ""
    device: bool = False
    saves_model: bool = False  # Or the export takes a checkpoint.
    watches: bool = False  # The loss of each source, and sample answers.
    faults: tuple[str, ...] = ()

    def __str__(self):
        shown = [field.name for field in dataclasses.fields(self)[1:-1] if getattr(self, field.name) != field.default]
        return " ".join(f"{name}={getattr(self, name)}" for name in shown)

    @property
    def rounds(self):
        """Whether batches get cut into pieces, which a resume goes on doing also after a shortage that stopped it."""
        return bool({"memory recovered", "memory exhausted"} & set(self.faults))


def draw(seed):
    dice = random.Random(seed)
    pick, one = dice.choice, Draw(seed)

    def chance(probability):
        return dice.random() < probability

    one.batch, one.accumulation = pick([1, 2, 2, 3]), pick([1, 1, 2, 2, 3])
    per_step, per_epoch = one.batch * one.accumulation, dice.randint(2, 4)
    one.rows = per_step * per_epoch + pick([0, dice.randrange(per_step), dice.randrange(per_step)])
    one.stream = chance(0.15)
    if one.stream or chance(0.6):
        one.steps = dice.randint(6, 8)
    else:
        one.epochs = pick([1.5, 2.0] if per_epoch == 4 else [2.0, 2.5, 3.0])
    one.logging_steps = pick([1, 1, 2, 3])
    one.saves, one.limit = pick([1, 2, 2, 3, 3, "epoch", "epoch", "no"]), pick([None, 1, 2])
    one.evaluation = pick(["no", "no", 2, 3, "epoch"])
    if one.saves != "no" and chance(0.3):
        one.best, one.evaluation, one.patience = True, one.saves, pick([0, 1, 2])
    one.background = chance(0.25)
    one.optimizer = pick(["adamw_torch", "adamw_torch", "sgd", "adafactor"])
    one.scheduler, one.warmup = pick(["linear", "cosine", "constant_with_warmup", "polynomial"]), pick([0, 0, 2])
    one.clips, one.bfloat16, one.lora, one.dropout = chance(0.8), chance(0.2), chance(0.3), chance(0.6)
    one.random_collator = chance(0.3)
    one.packing = chance(0.2) and not one.random_collator and not one.stream
    if chance(0.06):
        one.workers, one.persistent = 1 if one.stream else pick([1, 2]), chance(0.5)
    if one.persistent:  # Rare and slow, so make the weights feel every generator.
        one.dropout, one.random_collator, one.packing = True, True, False
    one.overrides = tuple(name for name in OVERRIDES[: -1 if one.stream else None] if chance(0.12))
    one.draws_in = pick(NOISY_EVENTS) if chance(0.3) else ""
    one.writes_on_save, one.registers = chance(0.15), chance(0.25)

    disk = ["disk full"] if one.saves != "no" else []
    if disk and not one.best and one.draws_in != "on_save":  # A save that is lost can't be the best, or call on_save.
        disk.append("disk full once")
    families = [["kill"], ["sigterm"], ["exception"], ["memory"], *([["kill in save"], disk] if disk else [])]
    kinds = [pick(pick(families)) for _ in range(dice.randint(1, 3))]
    shortages = ["memory recovered", "memory recovered", "memory exhausted", "memory in update"]
    if "compute_loss" in one.overrides:
        shortages = ["memory, own loss", "memory in update"]
    one.faults = tuple(pick(shortages) if kind == "memory" else kind for kind in kinds)
    _add_features(one, random.Random(f"features {seed}"))
    if one.rounds or one.fast:  # Nothing that draws other noise for pieces, or that magnifies a rounding error.
        one.optimizer, one.patience = "sgd", 0
        one.dropout = one.bfloat16 = one.best = one.packing = False
    if one.packing:  # Before transformers 4.47, an epoch shorter than a step is not exact.
        one.rows = one.rows * 5 // 2
    return one


def _add_features(one, dice):
    """Our own features. They have dice of their own, so that a new one changes no other part of a draw."""

    def chance(probability):
        return dice.random() < probability

    has_saves = one.saves != "no"
    one.fast = chance(0.25)
    one.mirror = has_saves and chance(0.3)
    one.rolls_back = has_saves and chance(0.25)
    one.mount = dice.choice(["gcsfuse", "mountpoint"]) if chance(0.15) else ""
    one.device = chance(0.15)
    one.saves_model = not has_saves or chance(0.5)
    one.registers |= chance(0.15)
    one.steers = one.registers and dice.choice(["", "by level", "by count"]) or ""
    one.cure = dice.choice(CURES) if chance(0.3) else ""
    one.watches = chance(0.4)
    if one.rolls_back:  # Its control skips the lost steps. That can't take back a count, a save or an evaluation.
        one.steers = one.steers and "by level"
        one.draws_in = "" if one.draws_in == "on_save" else one.draws_in
        one.best, one.patience = False, 0
        # A full disk may leave no checkpoint to go back to.
        one.faults = tuple("kill in save" if kind.startswith("disk") else kind for kind in one.faults)
    if one.cure == "updates_round_away" and (one.rounds or one.fast):
        one.cure = ""
    if one.cure == "updates_round_away":
        one.bfloat16, one.lora, one.optimizer = True, False, "adamw_torch"
        one.overrides = tuple(name for name in one.overrides if name != "create_optimizer")
    if one.cure in ("eos_never_trained", "double_bos"):
        one.random_collator = one.packing = False
    if one.cure in ("unsaved_weights", "tied_head_parted"):
        one.lora = True
