"""What differs between the releases of the libraries that read data files."""

import inspect

import pyarrow.parquet as pq
from packaging.version import Version

from .versions import installed

_CHECKSUMS = {"page_checksum_verification": True}
PARQUET_CHECKS = _CHECKSUMS if _CHECKSUMS.keys() <= inspect.signature(pq.ParquetFile).parameters.keys() else {}


def detect_encoding(sample: bytes) -> tuple[str | None, float]:
    """The encoding that chardet finds, and its confidence."""
    import chardet

    if installed("chardet") >= Version("7.8"):
        era = chardet.EncodingEra.MODERN_WEB
        found = chardet.detect(
            sample, max_bytes=len(sample), encoding_era=era, prefer_superset=True, no_match_encoding=None
        )
        return found["encoding"], found["confidence"]
    # An older requests holds chardet at release 5, which is sure that Polish is Windows-1252.
    found = chardet.detect(sample)
    is_unicode = str(found["encoding"]).upper().startswith("UTF")
    return found["encoding"], found["confidence"] if is_unicode else 0
