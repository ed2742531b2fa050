"""fsspec drivers over a local folder, into which a test injects faults."""

import contextlib

import fsspec
from fsspec.implementations.local import LocalFileSystem


def faulty(folder, rule=lambda call, path: None):
    """The folder's URL under a driver that calls ``rule`` before a listing, and after opening a file in some mode."""

    class Faulty(LocalFileSystem):
        local_file = False

        @classmethod
        def _strip_protocol(cls, path):
            return "/" + str(path).rpartition("://")[2].strip("/")

        def ls(self, path, **options):
            rule("ls", path)
            return super().ls(path, **options)

        def _open(self, path, mode="rb", **options):
            with contextlib.ExitStack() as on_failure:
                file = on_failure.enter_context(contextlib.closing(super()._open(path, mode, **options)))
                rule(mode, path)
                on_failure.pop_all()
            return file

    fsspec.register_implementation("faulty", Faulty, clobber=True)
    return f"faulty://{folder}"
