"""The guards, in the order in which each point calls them. On a hook that several share, the first is outermost."""

from ..session import names_of
from .audit import Audit
from .base import Guard
from .baseline import Baseline
from .best import BestModel
from .best_direction import BestDirection
from .checkpoints import Checkpoints
from .console import Console
from .dealing import Dealing
from .description import Description
from .evaluated_rows import EvaluatedRows
from .evaluation import EvaluationLoss, EvaluationMemory
from .fast import FastSteps
from .learning import Learning
from .log_file import LogRows
from .loss_filter import LossFilter
from .loss_scaling import LossScaling
from .loss_trend import LossTrend
from .losses import Losses
from .memory import Memory
from .optimizer_state import OptimizerState, SynchronisedSteps
from .preflight import Preflight
from .reference import FixedReference, Generations, MovingReference, PrecomputedReference
from .registered import RegisteredState
from .rehearsal import Rehearsal
from .replay import Replay
from .rollbacks import Rollbacks
from .rounding import Rounding
from .router import RouterGradient
from .row_losses import RowLosses
from .samples import Samples
from .signals import Signals
from .spikes import Spikes
from .stalls import Stalls
from .statistics import RunningStatistics
from .steps import Steps
from .stops import Stops
from .token_loss import TokenLoss
from .trackers import Trackers
from .values import Values
from .watched_rows import WatchedRows

GUARDS: tuple[type[Guard], ...] = (
    Preflight,
    Audit,  # Its cures come before any other guard sees a batch.
    Rehearsal,
    Baseline,
    LossScaling,
    Values,  # Before anything that reads a logged value.
    LogRows,
    Stalls,  # Disarmed before the trackers are closed, which may take long.
    Trackers,
    LossFilter,
    FastSteps,  # It learns from a shortage before that is forgotten.
    Memory,
    EvaluationLoss,
    EvaluationMemory,
    EvaluatedRows,
    TokenLoss,  # An evaluation that is begun again is counted afresh.
    Steps,  # A step that is not finite is no spike.
    Spikes,
    RunningStatistics,
    Losses,
    LossTrend,
    Learning,
    RouterGradient,
    Rounding,
    SynchronisedSteps,
    OptimizerState,
    RegisteredState,
    PrecomputedReference,  # Before the weights are prepared for a load.
    Rollbacks,  # Diverge, then save, then stop: bad weights are never saved, and a stop always is.
    Checkpoints,
    Dealing,  # After the checkpoint is chosen, and inside the loader that keeps the place.
    WatchedRows,  # It must reach the plain loader before that is dealt out.
    RowLosses,
    Description,  # It reads the table of the watched rows.
    Samples,
    FixedReference,
    MovingReference,
    Generations,
    BestDirection,  # After the checkpoint is chosen, which says what cures the run has.
    BestModel,
    Stops,  # After the save, and after every guard that may find something at the run's end.
    Replay,
    Console,
    Signals,
)

#: What ``disabled_guards`` takes.
NAMES = names_of(GUARDS)
