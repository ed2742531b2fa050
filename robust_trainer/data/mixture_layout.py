"""Decides which columns a mixture has, and where each source's own columns go among them."""

from collections.abc import Mapping
from dataclasses import dataclass

import datasets

from ..compat.mixtures import CHAT_EXTRAS, PLAIN_PAIR
from ..compat.preparation import MASK_COLUMNS
from ..errors import DataError
from ..formats import SOURCE_COLUMN
from ..record.messages import logger
from .images import IMAGE_COLUMNS
from .storage import JSON_FEATURES

CHATS = "conversations"
CHAT_PAIRS = "pairs of turns"
PLAIN_PAIRS = "pairs of strings"
TEXT = "plain text"
TOKENS = "tokens"
_TOKEN_COLUMNS = ("input_ids", "attention_mask", *MASK_COLUMNS)
_BESIDE_TURNS = (*CHAT_EXTRAS, *IMAGE_COLUMNS)
_TRAINED_ON = ("messages", "conversations", "prompt", "completion", "text", *_TOKEN_COLUMNS)


@dataclass
class Part:
    """One source of a mixture."""

    name: str
    rows: datasets.Dataset
    shape: str
    origins: dict[str, list[str]]  # For each column of the mixture, the source's own columns that fill it.

    def feature(self, column: str) -> object:
        """How the source stores this column of the mixture, or None if it has no single such column."""
        own = self.origins.get(column, [])
        return self.rows.features[own[0]] if len(own) == 1 else None


def parts_of(sources: Mapping[str, datasets.Dataset], text_field: str) -> list[Part]:
    parts = [_part(name, rows, text_field) for name, rows in sources.items()]
    trained_on = {frozenset(part.rows.column_names).intersection([*_TRAINED_ON, text_field]) for part in parts}
    is_one_shape = len({part.shape for part in parts}) == 1
    if not is_one_shape:
        _keep_shapes_apart(parts)
    # Where the sources agree on what they offer the trainer, it chooses as it would for one of them.
    withheld = () if is_one_shape and len(trained_on) == 1 else (*_TRAINED_ON, text_field)
    for column in _shared_columns(parts):
        if column not in (*withheld, *_BESIDE_TURNS, SOURCE_COLUMN):
            for part in parts:
                part.origins = _with_column(part.origins, column)
    unused = {name for part in parts for name in part.rows.column_names if not _is_used(part.origins, name)}
    if unused:
        logger.info(f"Columns not used in the mixture: {', '.join(map(repr, sorted(unused)))}.")
    return parts


def _is_used(origins: dict[str, list[str]], column: str) -> bool:
    return any(column in own for own in origins.values())


def _with_column(origins: dict[str, list[str]], column: str) -> dict[str, list[str]]:
    return origins if _is_used(origins, column) else {**origins, column: [column]}


def _shared_columns(parts: list[Part]) -> list[str]:
    features = parts[0].rows.features
    return [name for name in features if all(part.rows.features.get(name) == features[name] for part in parts)]


def _part(name: str, rows: datasets.Dataset, text_field: str) -> Part:
    """The shape is the one that trl would see in the source alone."""
    present = set(rows.column_names)
    beside = {column: [column] for column in _BESIDE_TURNS if column in present}
    if "input_ids" in present:
        return Part(name, rows, TOKENS, {column: [column] for column in _TOKEN_COLUMNS if column in present})
    if {"prompt", "completion"} <= present:
        shape = PLAIN_PAIRS if isinstance(rows.features["prompt"], datasets.Value) else CHAT_PAIRS
        return Part(name, rows, shape, {"prompt": ["prompt"], "completion": ["completion"], **beside})
    if turns := [column for column in ("messages", "conversations") if column in present]:
        return Part(name, rows, CHATS, {"messages": turns[:1], **beside})
    if text_field in present:
        return Part(name, rows, TEXT, {text_field: [text_field], **beside})
    raise DataError(
        f"The source {name} has no column {text_field!r}, messages, or prompt and completion; it has "
        f"{rows.column_names}. Mend its columns, or dataset_text_field."
    )


def _keep_shapes_apart(parts: list[Part]) -> None:
    shapes = {part.shape for part in parts}
    listed = "; ".join(f"{part.name} has {part.shape}" for part in parts)
    has_images = any(column in part.origins for part in parts for column in IMAGE_COLUMNS)
    if TOKENS in shapes:
        raise DataError(f"Tokens can't be mixed with text: {listed}. Tokenize all the sources, or none.")
    if has_images and shapes - {CHATS, CHAT_PAIRS}:
        raise DataError(f"Images can be mixed only with conversations: {listed}. Write all the rows as turns.")
    for part in parts:
        if part.shape == PLAIN_PAIRS:
            part.origins = {(column if CHAT_PAIRS in shapes else own): [own] for column, own in PLAIN_PAIR.items()}
        elif part.shape == TEXT:
            part.origins = {"text": next(iter(part.origins.values()))}
        elif part.shape == CHAT_PAIRS and has_images:  # trl's collator of images takes one shape.
            part.origins["messages"] = [*part.origins.pop("prompt"), *part.origins.pop("completion")]
            logger.warning(
                f"Beside images, the pairs of {part.name} become whole conversations, so their prompts are trained "
                "on too. To train on answers alone, set assistant_only_loss."
            )


def features_of(parts: list[Part]) -> tuple[datasets.Features, set[str]]:
    """The mixture's features, and the columns of conversations that are stored anew, as the loader stores tools."""
    chats = [part for part in parts if part.shape in (CHATS, CHAT_PAIRS)]
    anew: set[str] = set()
    if not all(_is_stored_alike(column, chats) for column in (*JSON_FEATURES, "image")):
        for part in chats:
            part.origins = {("images" if column == "image" else column): own for column, own in part.origins.items()}
            anew.update(part.origins.keys() & JSON_FEATURES.keys())
    columns = dict.fromkeys(column for part in parts for column in part.origins)
    features = {column: JSON_FEATURES[column] if column in anew else _one_feature(column, parts) for column in columns}
    return datasets.Features({**features, SOURCE_COLUMN: datasets.Value("string")}), anew


def _is_stored_alike(column: str, chats: list[Part]) -> bool:
    """Whether the conversations can keep this column as they have it. trl fails on a null beside turns."""
    concerned = chats if column in _BESIDE_TURNS else [part for part in chats if column in part.origins]
    is_renamed = any(part.origins.get(column, [column]) != [column] for part in concerned)
    return not is_renamed and all(part.feature(column) == concerned[0].feature(column) for part in concerned)


def _one_feature(column: str, parts: list[Part]) -> object:
    features = [part.feature(column) for part in parts if column in part.origins]
    if len(features) < len(parts) and column in (*_TOKEN_COLUMNS, *IMAGE_COLUMNS):
        lacking = next(part.name for part in parts if column not in part.origins)
        raise DataError(
            f"The source {lacking} lacks the column {column!r}, which another has. Give it to all, or none."
        )
    if all(feature == features[0] for feature in features):
        return features[0]
    return datasets.Sequence(datasets.Value("int64")) if column in _TOKEN_COLUMNS else datasets.Value("string")
