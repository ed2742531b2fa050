"""What mounted buckets and their neighbours do, played out on Python's own file calls below one folder."""

import errno
import os
import sys
from pathlib import Path


def _refuse(code):
    raise OSError(code, os.strerror(code))


def _gcsfuse(event, path, args):
    if event == "os.rename" and path.is_dir() and any(path.iterdir()):
        _refuse(errno.EMFILE)


def _mountpoint(event, path, args):
    """An object can be written anew or deleted, and a folder is there only while it holds one."""
    if event == "os.rename":
        _refuse(errno.EPERM if path.is_dir() else errno.ENOSYS)
    changes = event == "open" and args[2] & os.O_ACCMODE != os.O_RDONLY and not args[2] & os.O_TRUNC
    if (changes or event in ("os.truncate", "os.utime", "os.chmod", "os.link")) and path.exists():
        _refuse(errno.EPERM)
    if event == "os.rmdir" and not _mountpoint.is_removing:
        _mountpoint.is_removing = True
        try:
            path.rmdir()
        finally:
            _mountpoint.is_removing = False
        _refuse(errno.ENOENT)


_mountpoint.is_removing = False
MOUNTS = {"gcsfuse": _gcsfuse, "mountpoint": _mountpoint}


def mount(kind, root):
    """For the rest of this process."""

    def watch(event, args):
        if (event == "open" or event.startswith("os.")) and args and isinstance(args[0], str | os.PathLike):
            parent = args[1] if event in ("os.remove", "os.rmdir") and args[1] not in (None, -1) else None
            path = Path(os.readlink(f"/proc/self/fd/{parent}") if parent else "", args[0]).absolute()
            if root in path.parents:
                MOUNTS[kind](event, path, args)

    sys.addaudithook(watch)


def sagemaker_sync(root, stage):
    for path in [path for path in root.rglob("*") if path.is_file() and ".sagemaker-" not in path.name]:
        path.with_name(f"{path.name}.sagemaker-uploading").unlink(missing_ok=True)
        path.with_name(f"{path.name}.sagemaker-{stage}").touch()
