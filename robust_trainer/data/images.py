"""Finds a conversation's images, and marks their places in its turns. No image is opened here."""

import base64
import binascii
import os
import re
from pathlib import Path
from typing import cast

from .rows import BadFile, BadRow, Fields
from .shapes import Example, NotText, Shape, is_blank, nested

IMAGE_COLUMNS = ("images", "image")
_MARK = "<image>"  # Where an image goes, as LLaVA's and LLaMA-Factory's files have it.
_DATA_URL = re.compile(r"data:[^,]*;base64,")
_REMOTE_URL = re.compile(r"[a-zA-Z][\w+.-]*://")


def with_images(example: Example, fields: Fields, shape: Shape, folder: Path) -> Example:
    """The row with its ``images``, if it has any. ``folder`` is where relative paths start."""
    turns = [turn for name in shape.writes for turn in cast(list[Fields], example[name])]
    has_places = any(isinstance(turn["content"], list) for turn in turns)
    listed = _listed(fields)
    if not (listed or has_places):
        return example
    questions = [turn for turn in turns if turn["role"] == "user"]
    if not questions:
        raise BadRow("the row has images, and no user's turn to show them in")
    if not has_places:
        _mark_places(questions, len(listed))
    # trl takes a question that is a plain string for one that has yet to be given the images.
    for turn in questions:
        if isinstance(turn["content"], str):
            turn["content"] = _text_parts(turn["content"])
    places = [part for turn in questions for part in cast(list[Fields], turn["content"]) if part["type"] == "image"]
    inline = [image for part in places if (image := part.pop("image", None))]
    images = listed or inline
    if len(images) != len(places):
        raise BadRow(f"the turns have places for {len(places)} images, and the row has {len(images)}")
    return {**example, "images": [_stored(image, folder) for image in images]}


def _listed(fields: Fields) -> list[object]:
    given = [name for name in IMAGE_COLUMNS if not is_blank(fields.get(name))]
    if len(given) > 1:
        raise BadRow("the row has both 'images' and 'image'")
    if not given:
        return []
    value = fields[given[0]]
    if isinstance(value, str) and not (value.strip().startswith("[") and value.strip().endswith("]")):
        return [value]
    return [value] if isinstance(value, bytes) else nested(value, repr(given[0]), list)


def _mark_places(questions: list[Fields], count: int) -> None:
    """Puts an image wherever the text has a mark. Without marks, all come before the first question, as in trl."""
    if not any(_MARK in str(turn["content"]) for turn in questions):
        questions[0]["content"] = _MARK * count + str(questions[0]["content"])
    for turn in questions:
        first, *others = str(turn["content"]).split(_MARK)
        parts = _text_parts(first)
        for text in others:
            parts += [{"type": "image"}, *_text_parts(text.removeprefix("\n"))]  # Templates add their own line end.
        turn["content"] = parts


def _text_parts(text: str) -> list[Fields]:
    return [{"type": "text", "text": text}] if text else []


def _stored(image: object, folder: Path) -> Fields:
    """An image as the datasets library stores it: its bytes, or else its absolute path."""
    if isinstance(image, dict):
        image = image.get("bytes") or image.get("path") or image.get("url")
    if isinstance(image, bytes):
        return {"bytes": image, "path": None}
    if not isinstance(image, str) or not image.strip():
        raise BadRow("an image is not a path")
    if opening := _DATA_URL.match(image):
        try:
            return {"bytes": base64.b64decode(image[opening.end() :]), "path": None}
        except (binascii.Error, ValueError):
            raise BadRow("an image is not valid base64") from None
    path = image.strip().removeprefix("file://")
    if _REMOTE_URL.match(path):
        raise NotText("an image is a URL, and none is fetched; download the images and give their paths")
    return {"bytes": None, "path": str(folder / os.path.expanduser(path))}


def check_images_are_trained_on() -> None:
    from ..compat.vision import WHY_NO_IMAGES

    if WHY_NO_IMAGES:
        raise BadFile(f"its rows have images, and {WHY_NO_IMAGES}.")
