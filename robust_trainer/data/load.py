"""``load_sft_dataset``: convert a file once, keep the result by its content, and report on every load."""

import contextlib
import io
import json
import os
import tempfile
from collections.abc import Generator, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import xxhash
from filelock import FileLock

from ..compat.versions import stack_versions
from ..errors import DataError
from ..formats import FORMAT_VERSION, OWN_FOLDER
from ..record.messages import logger
from ..storage.files import digest_of, replacing, write_json
from ..storage.rows import read_rows
from .json_files import read_json
from .rows import BadFile, BadRow, Row, to_json
from .shapes import Example, Shape, convert, find_shape, named_fields, unusual_roles
from .tables import read_parquet, read_table
from .text import find_encoding, open_text

if TYPE_CHECKING:
    import datasets

MAX_BAD_PERCENT = 1
_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    ".parquet": "parquet",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it",
    b"PAR1": "Parquet. End its name with .parquet",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_MAX_NAMED = 20


@dataclass
class _Summary:
    """What converting a file found. It is cached with the rows, so that every load can report it."""

    shape: str
    as_json: bool
    warnings: list[str]
    good: int = 0
    bad: int = 0
    notes: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)


def is_data_file(name: str) -> bool:
    """Whether ``name`` means a local file, present or not, rather than a folder or a dataset on the hub."""
    if "://" in name or os.path.isdir(name):
        return False
    return Path(name).suffix.lower() in _FORMATS or os.path.isfile(os.path.expanduser(name))


def load_sft_dataset(
    path: str | os.PathLike[str], *, output_dir: str | os.PathLike[str] | None = None, encoding: str | None = None
) -> "datasets.Dataset":
    """Read a JSONL, JSON, CSV, TSV or Parquet file into a dataset that the trainer takes as it is.

    Rows may be text, messages, prompt/completion, Alpaca or ShareGPT. Bad rows are set aside in
    ``output_dir/_robust/``, or without ``output_dir`` in ``_robust/`` beside the file. ``encoding`` is for a
    file that is neither Unicode nor Windows-1252.

    Raises ``DataError`` if the file is unreadable or ambiguous, or if over 1% of its rows are bad.
    """
    from .storage import open_rows

    source = Path(os.path.abspath(os.path.expanduser(path)))
    try:
        _check_arguments(source, encoding)
        content = digest_of(source)
        entry = _cache_folder() / _cache_key(source, content, encoding)
        with FileLock(f"{entry}.lock"):  # One rank converts; the others wait and reuse its work.
            summary = _cached(entry) or _convert(source, encoding, entry, content)
        _report(source, Path(output_dir).expanduser() if output_dir is not None else source.parent, entry, summary)
        return open_rows(entry / "rows.arrow", summary.unused, summary.as_json, summary.digests[0][:16])
    except BadFile as problem:
        raise DataError(f"{source}{f', line {problem.line}' if problem.line else ''}: {problem}") from None
    except UnicodeError as error:
        remedy = "Save it as UTF-8, or pass the right encoding="
        raise DataError(f"{source} can't be decoded ({error}). {remedy}.") from None
    except OSError as error:
        remedy = "Check that it is readable, and that HF_DATASETS_CACHE has room for a copy"
        raise DataError(f"{source} can't be loaded ({error}). {remedy}.") from error


def _check_arguments(source: Path, encoding: str | None) -> None:
    if not source.is_file():
        raise BadFile("it is a folder. Name one file in it." if source.is_dir() else "there is no such file.")
    if source.suffix.lower() not in _FORMATS:
        raise BadFile(f"its format is unknown. Convert it to one of {', '.join(_FORMATS)}, and name it so.")
    with source.open("rb") as file:
        head = file.read(32)
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic) and source.suffix.lower() != ".parquet":
            raise BadFile(f"it is {what}.")
    try:
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    except LookupError:
        raise BadFile(f"encoding={encoding!r} is unknown. Use one of Python's names, such as 'cp1252'.") from None


def _digests(entry: Path) -> list[str]:
    return [digest_of(entry / name) for name in ("rows.arrow", "rejected.jsonl")]


def _cache_key(source: Path, content: str, encoding: str | None) -> str:
    """Covers this code too, so that an upgrade never reuses what an older reader made of the file."""
    code = [digest_of(module) for module in sorted(Path(__file__).parent.glob("*.py"))]
    parts = [content, _FORMATS[source.suffix.lower()], encoding, stack_versions()["datasets"], code]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def _cache_folder() -> Path:
    import datasets

    folder = Path(datasets.config.HF_DATASETS_CACHE).expanduser().absolute() / "robust_trainer"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        logger.warning(f"{folder} can't be written ({error}), so a temporary folder is used. Set HF_DATASETS_CACHE.")
        return Path(datasets.fingerprint.get_temporary_cache_files_directory())
    return folder


def _cached(entry: Path) -> _Summary | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        summary = _Summary(**json.loads((entry / "summary.json").read_bytes()))
        if summary.digests == _digests(entry):
            return summary
    return None


def _convert(source: Path, encoding: str | None, entry: Path, content: str) -> _Summary:
    from .storage import NeedsJson, write_rows

    kind = _FORMATS[source.suffix.lower()]
    warnings: list[str] = []
    notes: set[str] = set()
    encoding = "" if kind == "parquet" else find_encoding(source, encoding, warnings)
    with contextlib.closing(_read(source, kind, encoding, notes)) as sample:
        try:
            shape = find_shape(sample)
        except BadFile as problem:
            doubt = (
                "" if encoding in ("", "utf_8") else f" It was read as {encoding}; if that is wrong, pass encoding=."
            )
            raise BadFile(f"{problem}{doubt}", problem.line) from None
    entry.mkdir(exist_ok=True)
    for as_json in (False, True):
        summary = _Summary(shape.name, as_json, list(warnings))
        with (
            contextlib.suppress(NeedsJson),
            contextlib.closing(_read(source, kind, encoding, notes)) as everything,
            replacing(entry / "rows.arrow") as arrow,
            (entry / "rejected.jsonl").open("w", encoding="utf-8") as rejected,
        ):
            summary.unused = write_rows(arrow, _sift(everything, shape, rejected, summary, notes), shape, as_json)
            break
    if digest_of(source) != content:
        raise BadFile("it changed while it was being read. Load it again once it is complete.")
    summary.digests, summary.notes = _digests(entry), sorted(notes)
    write_json(entry / "summary.json", asdict(summary))
    return summary


def _read(source: Path, kind: str, encoding: str, notes: set[str]) -> Generator[Row, None, None]:
    if kind == "parquet":
        yield from read_parquet(source)
    else:
        with open_text(source, encoding) as file:
            yield from read_json(file) if kind == "json" else read_table(file, notes)


def _sift(
    rows: Iterator[Row], shape: Shape, rejected: TextIO, summary: _Summary, notes: set[str]
) -> Iterator[tuple[Example, int]]:
    """Yields the good rows with their sizes, and writes down the bad ones."""
    known = {"", *shape.reads}
    ignored: set[str] = set()
    roles: dict[str, int] = {}
    for row in rows:
        try:
            fields = named_fields(row)
            converted = convert(fields, shape)
            _check_characters(converted)
        except BadRow as problem:
            summary.bad += 1
            record = {"line": row.line, "reason": _printable(str(problem)), "text": _printable(row.text)}
            print(json.dumps(record), file=rejected)
            continue
        except BadFile as problem:
            problem.line = row.line
            raise
        if len(ignored) < _MAX_NAMED:
            ignored.update(name[:40] for name in fields if name not in known)
        if shape.chat and len(roles) < _MAX_NAMED:
            roles = dict.fromkeys(sorted(unusual_roles(converted, shape)), row.line) | roles
        summary.good += 1
        yield converted, len(row.text)
    if roles:
        named = ", ".join(f"{role[:40]!r} (line {roles[role]})" for role in sorted(roles)[:_MAX_NAMED])
        summary.warnings.append(f"Roles kept as written: {named}. Rename them unless the chat template knows them.")
    if ignored:
        notes.add(f"Columns not used: {', '.join(map(repr, sorted(ignored)[:_MAX_NAMED]))}.")


def _check_characters(value: object) -> None:
    if isinstance(value, dict | list):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            _check_characters(item)
    elif isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise BadRow("the row has bytes that the file's encoding lacks, or half of a \\u escape pair") from None


def _printable(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()


def _report(source: Path, folder: Path, entry: Path, summary: _Summary) -> None:
    good, bad = summary.good, summary.bad
    for warning in summary.warnings:
        logger.warning(f"{source}: {warning}")
    # The path's digest keeps a/train.csv and b/train.csv apart.
    name = f"rejected_{source.name[:40]}_{xxhash.xxh32_hexdigest(os.fsencode(source))}.jsonl"
    places = [folder / OWN_FOLDER / name, entry.parent / OWN_FOLDER / name]
    if bad:
        first = next(read_rows(entry / "rejected.jsonl"))
        found = f"{bad:,} of {good + bad:,} rows are bad ({bad / (good + bad):.2%})"
        details = (
            f"The first is on line {first['line']}: {first['reason']}. All are in {_set_aside(source, entry, places)}"
        )
        if bad * 100 > (good + bad) * MAX_BAD_PERCENT:
            raise DataError(f"{source}: {found}, over the limit of {MAX_BAD_PERCENT}%. {details}; mend or remove them.")
        logger.warning(f"{source}: {found} and were set aside. {details}; mend them to train on them.")
    else:
        for place in places:
            with contextlib.suppress(OSError):
                place.unlink()  # The file has been mended since.
    logger.info(" ".join([f"{source}: read {good:,} rows as {summary.shape}.", *summary.notes]))


def _set_aside(source: Path, entry: Path, places: list[Path]) -> Path:
    """Writes the bad rows to the first place that takes them."""
    place, *others = places
    try:
        with replacing(place) as draft, draft.open("w", encoding="utf-8") as file:
            for row in read_rows(entry / "rejected.jsonl"):
                file.write(to_json({"format_version": FORMAT_VERSION, "file": _printable(str(source)), **row}) + "\n")
    except OSError:
        if not others:
            raise
        return _set_aside(source, entry, others)
    return place
