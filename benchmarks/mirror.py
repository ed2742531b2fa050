"""What ``checkpoint_mirror`` costs, with MinIO on loopback: ``python -m benchmarks.mirror``. Needs ``minio``.

It times how long a save of 0.6 GB holds training up, with and without a mirror, and measures the memory that
uploading and fetching take.
"""

import argparse
import functools
import os
import statistics
import tempfile
import threading
from pathlib import Path

import psutil

from robust_trainer.checkpoints import manifest
from robust_trainer.checkpoints.mirror import Mirror, Original
from robust_trainer.formats import MANIFEST_FILE
from robust_trainer.storage.files import checksum, write_json
from robust_trainer.storage.remote import Remote
from tests import minio, processes

from .speed import let_the_disk_settle
from .turns import build, llama, spread, take_turns


def _saving(saves, name, folder):
    options = {"model": llama(1024, 4), "max_steps": saves + 2, "per_device_train_batch_size": 1}
    mirror = {"checkpoint_mirror": "s3://bucket/stall"} if name == "mirrored" else {}
    return build("ours", folder, "cpu", save_steps=1, save_total_limit=1, **options, **mirror)


def stall(rounds):
    found = take_turns(functools.partial(_saving, rounds), ["plain", "mirrored"], rest=let_the_disk_settle)
    held = {name: one["after_update"] for name, one in found.items()}
    for name, seconds in held.items():
        ratio = statistics.median(seconds) / statistics.median(held["plain"])
        print(f"save of 0.6 GB, {name}: held up {spread(seconds, ' s')}, {ratio:.2f}x")


def _round_trip(folder, megabytes):
    (checkpoint := folder / f"checkpoint-{megabytes}").mkdir()
    with (checkpoint / "weights").open("wb") as file:
        file.writelines([os.urandom(10**6)] * megabytes)
    files = {"weights": checksum(checkpoint / "weights")}
    content = {"id": str(megabytes), "step": megabytes, "time": 0, "run": {"id": ""}, "settings": {}, "files": files}
    write_json(checkpoint / MANIFEST_FILE, manifest.with_digest(content))
    mirror, process, done = Mirror(Remote("s3://bucket/memory")), psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def sample():
        while not done.wait(0.01):
            seen.append(process.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    mirror.upload(Original(checkpoint, content, {}), 0, int)
    mirror.fetch(mirror.copies()[-1], "weights", checkpoint, int)
    done.set()
    print(f"upload and fetch of {megabytes} MB: {(max(seen) - seen[0]) / 1e6:.0f} MB more memory at the peak")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        server = minio.Server(Path(folder))
        os.environ.update(server.environment)
        server.start()
        try:
            stall(rounds)
            for megabytes in (200, 2000):
                if processes.finish(processes.start(_round_trip, Path(folder), megabytes), timeout=600) != [0]:
                    raise SystemExit("The round trip failed.")
        finally:
            server.stop()


if __name__ == "__main__":
    main()
