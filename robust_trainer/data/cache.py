"""The folder where converted rows are kept, and the names of its entries."""

import json
import tempfile
from pathlib import Path

import xxhash

from ..compat.versions import stack_versions
from ..record.messages import logger
from ..storage.files import digest_of


def key_of(description: object) -> str:
    """A digest that covers this code too, so that an upgrade never reuses what an older reader made of a file."""
    code = [digest_of(module) for module in sorted(Path(__file__).parent.glob("*.py"))]
    return xxhash.xxh3_128_hexdigest(json.dumps([description, stack_versions()["datasets"], code]).encode())


def cache_folder() -> Path:
    import datasets

    folder = Path(datasets.config.HF_DATASETS_CACHE).expanduser().absolute() / "robust_trainer"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        logger.warning(f"{folder} can't be written ({error}), so a temporary folder is used. Set HF_DATASETS_CACHE.")
        return Path(datasets.fingerprint.get_temporary_cache_files_directory())
    return folder
