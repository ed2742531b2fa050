"""One HTML page about a run, and the loss plots, made from nothing but the run's folder."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path

from ...errors import ConfigError, RobustTrainerError
from ...storage.files import replacing
from ..messages import logger
from ..report_place import write_page
from .page import render
from .run import read_run


def require_plotting() -> None:
    try:
        import_module("matplotlib.figure")  # A real import, because a broken install is found but fails to load.
    except ImportError as error:
        raise ConfigError(
            f"Curves need matplotlib, which can't be imported ({error}). Run pip install matplotlib, "
            'or install the plot extra from a clone: pip install ".[plot]".'
        ) from None


def write_report(
    run_dir: Path, checkpoints: Sequence[Mapping[str, object]], target: Path | None = None, url: str | None = None
) -> Path:
    """Writes the page, and returns its path.

    Each checkpoint has the keys of ``formats.Checkpoint``. With ``url``, the folder holds a mirror's records.
    """
    run = read_run(run_dir, checkpoints)
    run.url = url
    try:
        require_plotting()
    except ConfigError as error:
        logger.warning(f"The report has no curves. {error}")
        run.notes.append(str(error))
        charts = None
    else:
        from .plots import page_charts

        charts = page_charts(run)
    # Paths and errors can hold lone surrogates, which UTF-8 can't.
    page = render(run, charts).encode(errors="backslashreplace")
    if target:
        return _replace(target, page)
    return write_page(run_dir, lambda place: _replace(place, page))


def write_loss_plots(run_dir: Path) -> list[Path]:
    """``training_loss.png`` and ``training_eval_loss.png``, each if the run logged that loss."""
    require_plotting()
    from .plots import loss_pictures

    return [_replace(run_dir / name, picture) for name, picture in loss_pictures(read_run(run_dir, ())).items()]


def _replace(path: Path, content: bytes) -> Path:
    try:
        with replacing(path) as draft:
            draft.write_bytes(content)
    except OSError as error:
        raise RobustTrainerError(f"{path} can't be written ({error}). Free some space, or name another file.") from None
    return path
