"""``status``, ``verify`` and ``report``: the commands that read a run's folder. None imports torch."""

import argparse
import contextlib
import difflib
import shlex
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from ..checkpoints import mirrored_records
from ..checkpoints.mirror import Mirror
from ..checkpoints.verify import survey
from ..errors import ConfigError, RobustTrainerError
from ..formats import Checkpoint
from ..record.events import INTERVENTIONS, count_events
from ..record.messages import say
from ..record.secrets import masked
from ..record.status import read_status
from ..storage.files import strict_json
from ..storage.remote import Remote


class _Parser(argparse.ArgumentParser):
    """The argument parser of a command that takes a run's folder. It raises where argparse would exit."""

    def __init__(self, command: str, description: str, folder: str = "the run's output_dir") -> None:
        super().__init__(f"robust-trainer {command}", description=description, allow_abbrev=False)
        self.add_argument("folder", metavar="DIR", help=f"{folder}; or the URL of its checkpoint_mirror")

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See {self.prog} --help.")

    def read(self, argv: list[str]) -> argparse.Namespace:
        given, unknown = self.parse_known_args(argv)
        if unknown:
            nearest = difflib.get_close_matches(unknown[0], self._option_string_actions, n=1, cutoff=0)[0]
            raise ConfigError(f"{unknown[0]} is not an option of {self.prog}. Did you mean {nearest}?")
        given.url = given.folder if "://" in given.folder else None
        given.folder = Path(given.folder)
        if not given.url and not given.folder.is_dir():
            raise ConfigError(f"{given.folder} is not a folder. Give the run's output_dir.")
        return given


@contextlib.contextmanager
def _mirror_at(url: str) -> Iterator[Mirror]:
    try:
        yield Mirror(Remote(url))
    except RobustTrainerError:
        raise
    except Exception as error:  # Each driver has errors of its own.
        cause = f"{type(error).__name__}: {error}"
        raise RobustTrainerError(f"{url} can't be read ({cause}). Check the URL and the credentials.") from None


@contextlib.contextmanager
def _records(given: argparse.Namespace) -> Iterator[Path]:
    if not given.url:
        yield given.folder
        return
    with tempfile.TemporaryDirectory() as folder:
        with _mirror_at(given.url) as mirror:
            mirrored_records.get(mirror.remote, Path(folder))
        if not any(Path(folder).iterdir()):
            raise ConfigError(f"{given.url} holds no run. Give the URL that was its checkpoint_mirror.")
        yield Path(folder)


def _survey(given: argparse.Namespace, reads: bool) -> list[Checkpoint]:
    if not given.url:
        return survey(given.folder)
    with _mirror_at(given.url) as mirror:
        return mirror.survey(reads)


def status(argv: list[str]) -> int:
    from ..record.report.run import read_run
    from ..record.report.verdict import verdict

    parser = _Parser("status", "Say where a run stands. Exits with 1 if it failed or was killed.")
    parser.add_argument("--json", action="store_true", help="print JSON")
    given = parser.read(argv)
    with _records(given) as folder:
        found = read_status(folder)
        counts = count_events(folder)
        judged = verdict(read_run(folder, ())) if found else {}
    if found is None:
        raise ConfigError(
            f"{given.url or given.folder} has no status: robust_trainer never ran there. verify and report may work."
        )
    interventions = {kind: counts[kind] for kind in INTERVENTIONS if counts[kind]}
    error = found.get("error")
    can_resume = found["state"] not in ("running", "finished")
    mirror = found.get("mirror")
    paused = found["state"] == "interrupted" and not found.get("signal") and found.get("stopped_early")
    cause = ""
    if found.get("signal"):
        cause = f" by {found['signal']}"
    elif paused:
        cause = ": a callback paused it"
    ending = " (stopped early)" if found.get("stopped_early") and not paused else ""
    lines = {
        "state": found["state"] + cause,
        "disk": found.get("disk_full") and "full when this was written. Free some space.",
        "step": f"{found['step']} of {found.get('max_steps') or '?'}{ending}",
        "heartbeat": f"{time.ctime(found['heartbeat'])}, attempt {found['attempt']}",
        "last checkpoint": found.get("last_checkpoint") or "none",
        "best checkpoint": found.get("best_checkpoint"),
        "mirror": mirror and f"{mirror['last_checkpoint'] or 'nothing yet'} in {mirror['url']}",
        "mirror outage": mirror and mirror["error"],
        "sound": f"{judged['answer']}: {judged['reason']}",
        "interventions": ", ".join(f"{INTERVENTIONS[kind]} x{count}" for kind, count in interventions.items()),
        "error": error and f"{error['type']} on rank {error['rank']}: {error['message']}",
        "launched as": can_resume and shlex.join(found.get("command", ())),
    }
    as_text = "\n".join(f"{name:17}{text}" for name, text in lines.items() if text)
    say(strict_json({**found, "interventions": interventions, "verdict": judged}) if given.json else as_text)
    return int(found["state"] in ("failed", "killed"))


def verify(argv: list[str]) -> int:
    about = "Check checkpoints against their manifests, changing nothing. Exits with 1 if one is damaged."
    parser = _Parser("verify", about, "the run's output_dir, or one checkpoint")
    parser.add_argument("--json", action="store_true", help="print JSON")
    given = parser.read(argv)
    rows = _survey(given, reads=True)
    if given.json:
        say(strict_json({"checkpoints": rows}))
    else:
        for row in rows:
            note = "no manifest, so only its structure was checked" if row["verdict"] == "plausible" else ""
            say(f"{row['name']:20}{row['verdict']:12}{'; '.join(row['problems']) or note}".rstrip())
    if all(row["verdict"] == "unfinished" for row in rows):
        raise RobustTrainerError(f"{given.url or given.folder} holds no committed checkpoint.")
    return int(any(row["verdict"] == "damaged" for row in rows))


def report(argv: list[str]) -> int:
    from ..record.report import write_report

    parser = _Parser("report", "Write one self-contained HTML page about a run.")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="where to write it (default: DIR/report.html; here, for a URL)"
    )
    given = parser.read(argv)
    target = given.output or (Path("report.html") if given.url else None)
    with _records(given) as folder:
        say(write_report(folder, _survey(given, reads=False), target, given.url and masked(given.url)))
    return 0
