"""Refuses the columns that no shape keeps, but without which a row would teach something else."""

from dataclasses import dataclass

from .files import DataFile
from .images import IMAGE_COLUMNS
from .rows import BadFile, Fields, blamed_on
from .shapes import Shape, is_blank

MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")
_MASKS = ("completion_mask", "assistant_masks", "labels")
_PREFERENCES = ("chosen", "rejected")
_VERDICTS = ("label", "kto_tag")
_CONTEXT = ("input", "context", "history")
WATCHED = (*MEDIA, *_MASKS, *_PREFERENCES, *_VERDICTS, "context")
_REJECTING = ("false", "0", "0.0")
_ACCEPTING = ("true", "1", "1.0")
_OR_REMOVE = "If the rows need no such column, remove it, or name the others in the `columns` of a datasets entry."


@dataclass
class ColumnWatch:
    """Looks at the columns that the shape leaves out, in all the rows of a dataset."""

    shape: Shape
    first_rejected: tuple[DataFile, int, str] | None = None  # With the line and the column.
    has_classes: bool = False  # A label other than yes and no is no verdict on the answer.
    has_warned: bool = False

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns whose rows must be shown to ``see``, unless they are blank there."""
        watched = [name for name in (*MEDIA, *_MASKS) if not (self.shape.chat and name in IMAGE_COLUMNS)]
        if self.shape.name != "text":
            watched += _PREFERENCES
            watched += () if self.has_classes else _VERDICTS
            watched += () if self.has_warned else _CONTEXT
        return tuple(name for name in watched if name not in self.shape.reads)

    def see(self, fields: Fields, file: DataFile, line: int) -> None:
        if fields.keys().isdisjoint((*WATCHED, *_CONTEXT)):
            return
        for name in self.columns:
            if not is_blank(fields.get(name)):
                self._judge(name, fields, file, line)

    def _judge(self, name: str, fields: Fields, file: DataFile, line: int) -> None:
        value = fields[name]
        read = [fields.get(column) for column in self.shape.reads]
        if name in MEDIA:
            cause = f"the column {name!r} holds media, and only the text about it would be trained on"
            raise BadFile(f"{cause}. Load the file with the datasets library. {_OR_REMOVE}")
        if name in _MASKS and "input_ids" in fields:
            cause = f"the column {name!r} says which tokens to learn, and the whole text would be trained on"
            raise BadFile(f"{cause}. Load the file with the datasets library. {_OR_REMOVE}")
        if name in _PREFERENCES and fields.get("chosen") not in filter(None, read):
            cause = f"the column {name!r} makes this preference data, and the chosen answer would not be trained on"
            raise BadFile(f"{cause}. Make that the row's answer. {_OR_REMOVE}")
        if name in _VERDICTS:
            verdict = str(value).strip().lower()
            self.has_classes |= verdict not in (*_REJECTING, *_ACCEPTING)
            if verdict in _REJECTING:
                self.first_rejected = self.first_rejected or (file, line, name)
        if name in _CONTEXT and not (isinstance(value, str) and value.strip() in _all_text(read)):
            self.has_warned = True
            file.warnings.add(
                f"The column {name!r} (line {line}) is not part of {self.shape.name} rows, and is left out. "
                "If the answers depend on it, add it to the prompts."
            )

    def finish(self) -> None:
        if self.first_rejected and not self.has_classes:
            file, line, name = self.first_rejected
            cause = f"the column {name!r} marks this answer as a bad one, as for KTO, and it would be trained on"
            with blamed_on(file.path):
                raise BadFile(f"{cause}. Remove such rows. {_OR_REMOVE}", line)


def _all_text(value: object) -> str:
    if isinstance(value, dict):
        value = list(value.values())
    return "\n".join(map(_all_text, value)) if isinstance(value, list) else str(value)
