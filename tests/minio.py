"""A real MinIO server on loopback."""

import contextlib
import os
import shutil
import subprocess
import urllib.request

from tests import processes

PROGRAM = shutil.which("minio")
USER, PASSWORD = "tester", "not-a-real-password"


class Server:
    def __init__(self, folder):
        self._folder, self._address, self._process = folder, f"127.0.0.1:{processes.free_port()}", None
        (folder / "data/bucket").mkdir(parents=True)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{self._address}",
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self):
        settings = {
            "MINIO_ROOT_USER": USER,
            "MINIO_ROOT_PASSWORD": PASSWORD,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
        command = [PROGRAM, "server", "--quiet", "--address", self._address, "--certs-dir", "certs", "data"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(command, cwd=self._folder, env={**os.environ, **settings}, **quiet)
        processes.wait_for(self._answers)

    def _answers(self):
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"http://{self._address}/minio/health/cluster", timeout=2).status == 200

    def stop(self):
        self._process.kill()
        self._process.wait()
