"""Parts the good rows from the bad: a block at once where its rows are plain, and otherwise row by row."""

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TextIO

import numpy

from .columns import convert_table
from .files import DataFile
from .images import IMAGE_COLUMNS, with_images
from .lost_rows import check_nothing_is_lost
from .meaning import ColumnWatch
from .rows import BadFile, BadRow, Block, Fields, Row, column_name, printable
from .shapes import Example, Shape, convert, named_fields, unusual_roles
from .turn_weights import settle_weights

if TYPE_CHECKING:
    from .storage import RowWriter

_MAX_NAMED = 20
_SKIPS = "An answer has 'weight' 0, so RobustSFTTrainer trains only on the other answers. Stock ignores weights."
_IDLE_WEIGHT = (
    "A turn that is not the assistant's has 'weight' 0 (line {}), which doesn't keep it out of the loss. "
    "Set assistant_only_loss for that."
)


@dataclass
class Sieve:
    """Hands the good rows to ``writer`` and the bad ones to ``rejected``, and counts both."""

    shape: Shape
    writer: "RowWriter"
    rejected: TextIO
    watch: ColumnWatch | None
    good: int = 0
    bad: int = 0
    ignored: set[str] = field(default_factory=set)
    roles: set[str] = field(default_factory=set)
    last_names: list[str] = field(default_factory=list)
    has_weights: bool = False  # Whether one has been warned of, or noted.

    def take(self, item: Row | Block, file: DataFile, shard: int) -> None:
        if isinstance(item, Row):
            self._write(item, file, shard)
            return
        if self.writer.as_json or not (parsed := item.parse()):
            for row in item.rows():
                self._write(row, file, shard)
            return
        self._note_columns(parsed.table.column_names)
        watched = self.watch.columns if self.watch else ()
        watched += IMAGE_COLUMNS if file.reads_images else ()
        table, plain = convert_table(parsed, self.shape, self.has_weights, watched)
        others = []
        places = []
        for index in numpy.delete(numpy.arange(len(item)), plain).tolist():
            examples = [example for row in item.rows_at(index) for example in self._examples(row, file, shard)]
            others += examples
            places += [index] * len(examples)
        self.good += len(plain)
        self.writer.add_table(table, others, numpy.argsort(numpy.append(plain, places), kind="stable"))

    def _write(self, row: Row, file: DataFile, shard: int) -> None:
        for example in self._examples(row, file, shard):
            self.writer.add(example, len(row.text))

    def _examples(self, row: Row, file: DataFile, shard: int) -> list[Example]:
        """A bad row gives none, and is written down."""
        try:
            self._note_columns([*row.fields] if isinstance(row.fields, dict) else [])
            fields = named_fields(row, self.shape.text_column)
            if self.watch:
                self.watch.see(fields, file, row.line)
            example = convert(fields, self.shape)
            if self.shape.chat:
                example = self._with_images(example, fields, file)
            _check_characters(example)
            if self.shape.chat:
                self._note_chat(example, file, row.line)
        except BadRow as problem:
            check_nothing_is_lost(row, problem, self.shape)
            self.bad += 1
            record = {"shard": shard, "line": row.line, "reason": printable(str(problem)), "text": printable(row.text)}
            print(json.dumps(record), file=self.rejected)
            return []
        except BadFile as problem:
            problem.line = row.line
            raise
        self.good += 1
        return [example]

    def _with_images(self, example: Example, fields: Fields, file: DataFile) -> Example:
        return with_images(example, fields if file.reads_images else {}, self.shape, file.path.parent)

    def _note_chat(self, example: Example, file: DataFile, line: int) -> None:
        weights = settle_weights(example, self.shape)
        if weights.an_answer:
            file.notes.add(_SKIPS)
        elif weights.another_turn and not self.has_weights:
            file.warnings.add(_IDLE_WEIGHT.format(line))
        self.has_weights |= any(weights)
        if len(self.roles) < _MAX_NAMED and (new := unusual_roles(example, self.shape) - self.roles):
            self.roles |= new
            named = ", ".join(f"{role[:40]!r} (line {line})" for role in sorted(new)[:_MAX_NAMED])
            file.warnings.add(f"Roles kept as written: {named}. Rename them unless the chat template knows them.")

    def _note_columns(self, names: list[str]) -> None:
        if names == self.last_names:
            return
        self.last_names = names
        self.ignored.update({column_name(name)[:40] for name in names}.difference(self.shape.reads, [""]))
        if len(self.ignored) > _MAX_NAMED:
            self.ignored = set(sorted(self.ignored)[:_MAX_NAMED])


def _check_characters(value: object) -> None:
    if isinstance(value, dict):
        _check_characters([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            _check_characters(item)
    elif isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            cause = "the row has bytes that the file's encoding lacks (check encoding=), or half of a \\u escape pair"
            raise BadRow(cause) from None
