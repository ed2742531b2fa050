"""The installed versions, and the one table of upstream behaviour that no signature reveals."""

from dataclasses import dataclass
from functools import cache
from importlib import metadata

from packaging.version import Version

NEWEST_TESTED = {"transformers": "5.27", "trl": "1.20", "accelerate": "1.16", "peft": "0.22"}


@cache
def installed(package: str) -> Version:
    """The release that is installed; a development build counts as the release it leads to."""
    return Version(Version(metadata.version(package)).base_version)


@cache
def stack_versions() -> dict[str, str]:
    packages = ("robust_trainer", "torch", "transformers", "trl", "accelerate", "peft", "datasets", "deepspeed")
    found = {}
    for package in packages:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return found


def newer_than_tested() -> list[str]:
    return [
        f"{package} {installed(package)}"
        for package, newest in NEWEST_TESTED.items()
        if installed(package).release[:2] > Version(newest).release
    ]


@dataclass(frozen=True)
class Quirk:
    """A behaviour that only some releases of a package have.

    It is true when the installed ``package`` lies in ``[since, until)``. ``test`` fails if that is ignored.
    """

    package: str
    since: str
    until: str | None
    reason: str
    test: str

    def __bool__(self) -> bool:
        return _is_within(self.package, self.since, self.until)


@cache
def _is_within(package: str, since: str, until: str | None) -> bool:
    return installed(package) >= Version(since) and (until is None or installed(package) < Version(until))


def arrived_by(release: str, package: str = "transformers") -> Quirk:
    """Excuses a hook that earlier releases lack. ``release`` is the first that has it."""
    test = "tests/compat/test_hooks.py::test_every_hook_is_there_or_excused"
    return Quirk(package, "0", release, "This release has no such method, and so nothing to guard there.", test)


UNSYNCHRONISED_STEP = Quirk(
    "transformers", "4.46", "4.47",
    "After an uneven epoch the optimizer steps on a backward that ran under no_sync.",
    "tests/engines/test_founding_reports.py::test_transformers_35106_drifting_replicas",
)  # fmt: skip
STEPS_SPAN_EPOCHS = Quirk(
    "transformers", "0", "4.47",
    "Micro-batches are counted across epochs, so a step can end anywhere in an epoch.",
    "tests/checkpoints/test_exact_resume.py::test_from_every_checkpoint[uneven accumulation]",
)  # fmt: skip
LAST_WINDOW_COUNTS_ROWS = Quirk(
    "transformers", "4.46", "4.52",
    "An epoch's last window is sized by rows, not batches, and can leave batches unread.",
    "tests/checkpoints/test_exact_resume.py::test_from_every_checkpoint[unread last batches]",
)  # fmt: skip
STREAMS_END_IN_MID_STEP = Quirk(
    "transformers", "0", "5.27",
    "A stream's last micro-batches may join the next epoch's first step. They do on 4.57, and don't on 5.27.",
    "tests/engines/test_other_ranks.py::test_a_stream_that_ends_in_mid_step",
)  # fmt: skip
MEAN_LOSS_NEVER_DIVIDED = Quirk(
    "transformers", "4.46", "4.48",
    "Without a token count the logged loss is divided by the accumulation count, but the gradient is not.",
    "tests/guards/test_loss_scaling.py::test_a_mean_on_a_model_without_loss_arguments",
)  # fmt: skip
MISSING_COUNT_IGNORED = Quirk(
    "transformers", "4.48", "4.53",
    "A model that takes loss arguments is trusted to have scaled its loss even when it got no token count.",
    "tests/guards/test_loss_scaling.py::test_a_mean_without_a_token_count",
)  # fmt: skip
STEP_SCALES_BEFORE_BACKWARD = Quirk(
    "transformers", "5.2", None,
    "training_step scales the loss even where backward divides it again, which 5.2 to 5.4 always have it do.",
    "tests/guards/test_loss_scaling.py::test_accumulation_does_not_change_the_scale[OldMean]",
)  # fmt: skip
DEEPSPEED_DIVIDES_LOSS = Quirk(
    "transformers", "0", "4.49",
    "DeepSpeed is left to divide every loss by the accumulation count.",
    "tests/engines/test_ranks.py::test_an_own_mean_has_stocks_scale_under_zero",
)  # fmt: skip
COUNT_WITHOUT_DEVICE = Quirk(
    "trl", "0.16", "0.17",
    "The padding-free token count is built on the CPU and then gathered.",
    "tests/compat/test_token_counts.py::test_counts_are_built_on_the_accelerators_device",
)  # fmt: skip
DTYPE_RENAMED = Quirk(
    "transformers", "4.56", None,
    "from_pretrained reads dtype, not torch_dtype, from its **kwargs.",
    "tests/compat/test_constructor.py::test_a_model_given_by_name_loads_in_either_dtype_spelling",
)  # fmt: skip
CUTS_WHILE_TOKENIZING = Quirk(
    "trl", "0", "0.15",
    "Rows are formatted in batches and cut by the tokenizer; prompt and completion go through the chat template.",
    "tests/preflight/test_rows.py::test_a_formatting_function_is_followed",
)  # fmt: skip
CHAT_TOKENIZED_AS_TEXT = Quirk(
    "trl", "0.15", "0.17",
    "A conversation is rendered, and tokenized with special tokens like any text.",
    "tests/preflight/test_rows.py::test_cut_answers_are_told_from_lost_ones",
)  # fmt: skip
EOS_APPENDED_AS_TOKEN = Quirk(
    "trl", "0.16", "0.17",
    "Every row is given a last EOS after it is tokenized, a conversation too.",
    "tests/preflight/test_rows.py::test_the_length_that_a_conversation_needs_is_the_one_that_trl_gives_it",
)  # fmt: skip
STREAMS_NOT_TOKENIZED = Quirk(
    "trl", "0", "0.10",
    "A stream reaches the collator as text, or fails on the way.",
    "tests/compat/test_constructor.py::test_a_formatting_func_works_per_row_or_batched",
)  # fmt: skip
ONLY_TABLES_OF_TEXT = Quirk(
    "trl", "0.15", "0.16",
    "Preparation fails on streams, and on rows that are already tokenized.",
    "tests/compat/test_constructor.py::test_tokenised_rows_are_taken_as_they_are",
)  # fmt: skip
CUTS_IN_COLLATOR = Quirk(
    "trl", "1.0", "1.8",
    "Rows are stored whole and cut by trl's own collator, so that with another max_length has no effect.",
    "tests/compat/test_constructor.py::test_a_2024_call_cuts_rows_for_any_collator",
)  # fmt: skip
TOOLS_COLUMN_IGNORED = Quirk(
    "trl", "0", "0.19",
    "The tools column never reaches the chat template.",
    "tests/preflight/test_rows.py::test_tools_are_reported_when_they_are_missing_from_the_batch",
)  # fmt: skip
PEEKING_CONSUMES = Quirk(
    "datasets", "2.20", "2.21",
    "A stream goes on where its last iterator stopped, so a look at its first row would take that row away.",
    "tests/compat/test_constructor.py::test_a_formatting_func_works_per_row_or_batched",
)  # fmt: skip
PADDING_FREE_RESCALES = Quirk(
    "transformers", "0", "5.10",
    "Padding-free batches give a gradient of another scale, because first tokens are counted differently.",
    "tests/preflight/test_batches.py::test_padding_free_is_suggested_only_where_it_gives_the_same_update",
)  # fmt: skip
EPOCH_LENGTH_READ_ONCE = Quirk(
    "transformers", "5.3", None,
    "The epoch's length is read before the loop, so a resumed epoch has to be told how much of it is left.",
    "tests/checkpoints/test_exact_resume.py::test_from_every_checkpoint[uneven accumulation]",
)  # fmt: skip
TORCH_RESTRICTS_UNPICKLING = Quirk(
    "torch", "2.6", None,
    "torch.load refuses NumPy arrays by default, so transformers before 4.47 can't read its own RNG file.",
    "tests/checkpoints/test_resume.py::test_stocks_checkpoint_resumes_exactly_with_restricted_unpickling",
)  # fmt: skip
