"""The names and keys of what a run stores. Released keys keep their words, whatever the code calls them."""

from typing import Any, TypedDict

FORMAT_VERSION = 1
OWN_FOLDER = "_robust"  # Hub pushes skip names that start with an underscore.
LOG_FILE = "trainer_log.jsonl"
STATUS_FILE = f"{OWN_FOLDER}/status.json"
EVENTS_FILE = f"{OWN_FOLDER}/events.jsonl"
MANIFEST_FILE = "robust_manifest.json"
UNFINISHED_FILE = "robust_unfinished"  # In a checkpoint that is written in place, until it is whole.
UNSAVED_PART = "unsaved"  # Among a resume point's parts: why each registered state that it lacks was left out.
# Among a manifest's settings: under which rules the run's rows were made. Absent if stock or 0.2 began the run.
EDITION_SETTING = "edition"
EDITION = 3
SOURCE_COLUMN = "source"  # In a mixture: the name of the file or dataset that each row is from.
# The kinds of the events that only the report and the export read.
DESCRIPTION_EVENT = "description"
SAMPLES_EVENT = "samples"
WORST_ROWS_EVENT = "worst_rows"
ELISION = " ... "  # Stands for text that is left out of the example in the ``preflight`` event.

# Mappings whose keys upstream, a library or a guard chooses.
Settings = dict[str, Any]
RandomState = dict[str, Any]
Part = dict[str, Any]


class FileEntry(TypedDict):
    """One file of a checkpoint. A first manifest has no checksums."""

    size: int
    xxh3_128: str | None


class Manifest(TypedDict, total=False):
    """``robust_manifest.json``, without its digest."""

    format_version: int
    id: str
    step: int
    time: float
    weights_finite: bool
    run: dict[str, object]
    settings: Settings
    cures: list[str]  # Absent in a run that stock or release 0.1 began.
    files: dict[str, FileEntry]
    unsettled: bool  # An override or a callback may not have got to add its files.
    only_to_resume: bool  # Saved at a stop of a run that may roll back. It displaces no other checkpoint.
    is_stocks: bool  # Only in the mirror: the checkpoint itself has no manifest.
    nodes: int  # How many disks hold a part of it, if more than one.
    doubt: str  # Why the user's own state in it may be of another moment than the weights.


class Dealt(TypedDict):
    """In the settings of a run that has changed its number of ranks: how its first ranks divided a step."""

    batch_size: int
    accumulation: int
    world_size: int
    asked: int  # The rows per rank and step in the latest launch's config, by which the same command is known.
    counts_all_ranks: bool  # Whether the loss was divided by the labels of all ranks.


class EpochStart(TypedDict, total=False):
    """What the loader was opened under, and for a past epoch how many batches it gave."""

    epoch: int
    random: RandomState
    sampler: Part
    fetched: int


class Position(TypedDict, total=False):
    """A place in the data, in batches. ``trail`` has the random state before each of the last few fetches."""

    epoch: int
    trained: int
    window: int
    fetched: int
    starts: list[EpochStart]
    past: Any  # A tensor of bytes: the starts of the epochs before those, packed.
    trail: dict[int, RandomState]


class JournalEntry(TypedDict):
    """States of registered objects, by name, as they were before one fetch of the loader."""

    epoch: int
    fetch: int
    states: Part


class Journal(TypedDict):
    """The registered states that batches were made under: what changed between fetches, and all at the last few."""

    changes: tuple[JournalEntry, ...]
    recent: tuple[JournalEntry, ...]


class LogPlace(TypedDict, total=False):
    """A place in the log file. ``tail`` is a digest of what precedes it, to recognise the file by."""

    size: int
    elapsed: float
    tail: str | None


class ResumePoint(TypedDict, total=False):
    """``robust_resume_R.pt``: all beside the weights and the optimizer that makes one moment of a run repeatable."""

    step: int
    random: RandomState
    history: int
    log: LogPlace
    state: Part
    trainer: Part
    metrics: Part
    patience: list[int]
    patience_limits: list[int]
    stopped_early: bool
    parts: dict[str, Part]  # The guards' own state.
    position: Position
    journal: Journal | None
    ends_epoch: bool
    evaluation_workers: list[str]  # The evaluation sets whose persistent workers are running.
    due: Part | None  # The logging, evaluation and saving that the step still owes.
    closed: "ResumePoint | None"  # A second point, from after the end of the step's epoch, if the run got that far.
    trained: int  # In that second point, the epoch's batches.
    # Added by a save, mostly to prove the load by.
    format_version: int
    weights: dict[str, list[float]]
    optimizer_states: int
    scaler: Part | None
    last_scheduled: int | None


class Checkpoint(TypedDict):
    """One checkpoint's verdict, as ``robust-trainer verify`` gives it."""

    name: str
    step: int
    verdict: str
    problems: list[str]
    bytes: int | None
    weights_finite: bool | None


class Shortage(TypedDict, total=False):
    """A pass that didn't fit in memory, on an engine that can't redo it in the process."""

    step: int
    positions: int
    rows: list[int] | list[str]
    texts: list[str]


class Failure(TypedDict, total=False):
    """The error that ended a run."""

    type: str
    message: str
    traceback: str
    rank: int
    shortage: Shortage


class Course(TypedDict):
    """The loss before the first update, and its level over the first and the last steps."""

    initial: float
    began: float
    ended: float | None


class MirrorStatus(TypedDict):
    """Where the mirror stands. ``error`` is set for as long as an outage lasts."""

    url: str
    last_checkpoint: str | None
    error: str | None


class Status(TypedDict, total=False):
    """Where a run stands, as ``status.json`` has it."""

    format_version: int
    state: str
    step: int
    max_steps: int | None
    started: float
    heartbeat: float
    attempt: int
    last_checkpoint: str | None
    best_checkpoint: str | None
    stopped_early: bool
    signal: str | None
    error: Failure | None
    command: list[str]
    known_flags: list[str]
    host: str
    pid: int
    world_size: int
    versions: dict[str, str]
    guards: dict[str, str]
    accept_findings: list[str]
    disk_full: bool
    mirror: MirrorStatus
    shortage: Shortage | None
    loss: Course | None
    own_loss: bool  # Whether it may be any other than a cross-entropy over tokens.
    evaluations: dict[str, list[list[float]]]
    run: dict[str, object] | None


class Event(TypedDict, total=False):
    """A row of ``events.jsonl``. Each kind adds keys of its own."""

    format_version: int
    attempt: int
    time: float
    step: int
    kind: str
    level: str
    message: str
