"""Joins datasets of any shapes into one, in which each row keeps its shape and is marked with its source."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import xxhash
from filelock import FileLock

from ..compat.mixtures import TURN_KEYS
from ..errors import DataError
from ..formats import SOURCE_COLUMN
from ..storage.files import digest_of, replacing
from .cache import cache_folder, key_of
from .features import coded_features, decoded
from .mixture_layout import Part, features_of, parts_of
from .rows import BadRow, Fields, blamed_on, to_json, without_nulls
from .shapes import nested
from .storage import JSON_FEATURES, open_rows

_BATCH_ROWS = 1000
_ABSENT: Fields = {"chat_template_kwargs": "{}", "images": []}  # trl fails on a null in these.


def mix(sources: Mapping[str, datasets.Dataset], text_field: str | None = None) -> datasets.Dataset:
    """The rows of all the sources, in their order. ``text_field`` names the column of plain text."""
    parts = parts_of(sources, text_field or "text")
    features, anew = features_of(parts)
    entry = cache_folder() / key_of([repr(features), [(part.name, part.origins, _digest(part)) for part in parts]])
    rows = entry / "rows.arrow"
    with blamed_on(entry), FileLock(f"{entry}.lock"):  # One rank writes; the others wait and reuse its work.
        if not _is_whole(rows):
            _write(parts, features.arrow_schema, anew, rows)
            rows.with_suffix(".digest").write_text(digest_of(rows))
    as_json = bool(anew) or any(map(_is_parsed_by_us, parts))
    return open_rows(rows, [], as_json, entry.name[:16])


def _is_parsed_by_us(part: Part) -> bool:
    """Whether it has the transform that parses JSON text, on the releases of datasets that have no such feature."""
    return part.rows.format["type"] == "custom"


def _is_whole(rows: Path) -> bool:
    with contextlib.suppress(OSError):
        return rows.with_suffix(".digest").read_text() == digest_of(rows)
    return False


def _tables(part: Part) -> Iterator[pa.Table]:
    """The source's rows as they are stored, so that nothing is parsed and no image is opened."""
    read = [name for own in part.origins.values() for name in own]
    return part.rows.with_format("arrow").select_columns(read).iter(_BATCH_ROWS)


def _digest(part: Part) -> str:
    """A dataset's own fingerprint can stay the same when a folder is saved again with other rows."""
    running = xxhash.xxh3_128(repr(part.rows.features).encode())
    for table in _tables(part):
        for batch in table.to_batches():
            running.update(batch.serialize())
    return running.hexdigest()


def _write(parts: list[Part], schema: pa.Schema, anew: set[str], path: Path) -> None:
    with replacing(path) as draft, draft.open("wb") as file, pa.ipc.new_stream(file, schema) as stream:
        for part in parts:
            try:
                for table in _tables(part):
                    columns = [_column(part, table, field, field.name in anew) for field in schema]
                    stream.write_table(pa.table(columns, schema.names).cast(schema))
            except (BadRow, pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
                raise DataError(f"The source {part.name} can't be mixed ({error}). Mend its columns.") from None


def _column(part: Part, table: pa.Table, field: pa.Field, is_stored_anew: bool) -> pa.Array | pa.ChunkedArray:
    """One column of the mixture, for some rows of a source."""
    name = field.name
    own = part.origins.get(name, [])
    if name == SOURCE_COLUMN:
        return pa.repeat(part.name, len(table))
    if not own:
        return pa.array([_ABSENT.get(name) if is_stored_anew else None] * len(table), _stored_type(field))
    if not is_stored_anew or (part.feature(name) == JSON_FEATURES[name] and _is_ours(part)):
        return table[own[0]]
    coded = coded_features(part.rows.features.arrow_schema)
    cells = [[decoded(without_nulls(cell), coded.get(column)) for cell in table[column].to_pylist()] for column in own]
    return pa.array([_as_stored(name, row) for row in zip(*cells, strict=True)], _stored_type(field))


def _is_ours(part: Part) -> bool:
    """Whether the loader has stored its conversations as JSON text. Another's list of strings may be anything."""
    return _is_parsed_by_us(part) or "ExactJson" in repr(part.rows.features)


def _stored_type(field: pa.Field) -> pa.DataType:
    """The column's type, with plain strings for JSON text."""
    if pa.types.is_list(field.type):
        return pa.list_(getattr(field.type.value_type, "storage_type", field.type.value_type))
    return getattr(field.type, "storage_type", field.type)


def _as_stored(column: str, cells: tuple[object, ...]) -> object:
    """One row's cells as the loader stores them. Several lists of turns become one."""
    if column == "chat_template_kwargs":
        return to_json(nested(cells[0], repr(column), dict))
    if column == "images":
        images = cells[0] if isinstance(cells[0], list) else list(filter(None, cells))
        return [{"path": image} if isinstance(image, str) else image for image in images]
    items = [
        nested(item, f"an item of {column!r}", dict) for cell in cells for item in nested(cell, repr(column), list)
    ]
    return [to_json(item if column == "tools" else _with_trls_keys(item)) for item in items]


def _with_trls_keys(turn: dict[str, Any]) -> Fields:
    return {TURN_KEYS.get(key, key): value for key, value in turn.items()}
