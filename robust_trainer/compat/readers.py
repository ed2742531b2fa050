"""What differs between the releases of the libraries that read data files."""

import inspect

import pyarrow.parquet as pq
from packaging.version import Version

from .versions import installed

_CHECKSUMS = {"page_checksum_verification": True}
PARQUET_CHECKS = _CHECKSUMS if _CHECKSUMS.keys() <= inspect.signature(pq.ParquetFile).parameters.keys() else {}


def knows_code_pages() -> bool:
    """Whether chardet's word on a code page can be taken. Release 5 is sure that Polish is Windows-1252."""
    return installed("chardet") >= Version("7.8")


def detect_encoding(sample: bytes) -> tuple[str | None, float]:
    """The encoding that chardet finds, and its confidence."""
    import chardet

    if knows_code_pages():
        found = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True)
    else:
        found = chardet.detect(sample)
    return found["encoding"], found["confidence"]
