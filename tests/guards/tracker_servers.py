"""As much of W&B's and ClearML's servers as their real clients need to open a run and log to it, on loopback."""

import base64
import contextlib
import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


@contextlib.contextmanager
def serving(answer):
    """Gives the address of a server that replies with the status and the JSON of ``answer(path, body)``."""

    class Handler(BaseHTTPRequestHandler):
        def reply(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.headers.get("Content-Encoding") == "gzip":
                body = gzip.decompress(body)
            status, content = answer(self.path, body)
            encoded = json.dumps(content).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(encoded)))
            self.end_headers()
            self.wfile.write(encoded)

        do_GET = do_POST = do_PUT = reply

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def kept_on_loopback(address):
    """The environment in which a client's request to any other host goes to ``address`` too, and is refused."""
    proxies = dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"], address)
    return proxies | dict.fromkeys(["NO_PROXY", "no_proxy"], "127.0.0.1")


class Wandb:
    """Keeps the steps of each run's loss curve, and refuses the id of a run in ``deleted``."""

    def __init__(self):
        self.curves = {}
        self.deleted = set()

    def environment(self, address, folder):
        settings = {"BASE_URL": address, "API_KEY": "0" * 40, "MODE": "online", "CONSOLE": "off", "SILENT": "true"}
        settings |= {"ERROR_REPORTING": "false", "INIT_TIMEOUT": "3"}
        settings |= dict.fromkeys(["X_DISABLE_STATS", "X_DISABLE_META", "X_DISABLE_MACHINE_INFO"], "true")
        settings |= {"X_STATS_COREWEAVE_METADATA_BASE_URL": address}
        settings |= dict.fromkeys(["DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"], str(folder))
        return {f"WANDB_{name}": value for name, value in settings.items()} | kept_on_loopback(address)

    def answer(self, path, body):
        if path.endswith("/file_stream"):
            rows = map(json.loads, json.loads(body).get("files", {}).get("wandb-history.jsonl", {}).get("content", []))
            self.curves[path.split("/")[-2]] += [row["train/global_step"] for row in rows if "train/loss" in row]
        if path != "/graphql":
            return 200, {}
        request = json.loads(body)
        if "createRunFiles" in request["query"]:
            return 400, {"errors": [{"message": "this server takes no files"}]}
        if "upsertBucket" not in request["query"]:
            return 200, {"data": {"viewer": {"id": "user", "entity": "team", "username": "user"}}}
        run = request["variables"].get("name") or request["variables"]["id"]
        if run in self.deleted:
            return 409, {"errors": [{"message": f"run {run} was previously created and deleted"}]}
        self.curves.setdefault(run, [])
        project = {"id": "project", "name": "project", "entity": {"id": "team", "name": "team"}}
        return 200, {"data": {"upsertBucket": {"bucket": {"id": run, "name": run, "project": project}}}}


class ClearML:
    """Keeps the tasks, and the steps of each one's loss curve."""

    def __init__(self):
        self.tasks = {}
        self.curves = {}

    def environment(self, address, folder):
        settings = dict.fromkeys(["API_HOST", "WEB_HOST", "FILES_HOST"], address)
        settings |= {"API_ACCESS_KEY": "key", "API_SECRET_KEY": "secret", "LOG_MODEL": "false"}
        settings |= {"CACHE_DIR": str(folder), "DEFAULT_OUTPUT_URI": str(folder)}
        # By default a thread runs git while the client forks, and about one start in ten then hangs in its close().
        config = Path(folder, "clearml.conf")
        config.write_text("sdk.development.vcs_repo_detect_async: false")
        settings["CONFIG_FILE"] = str(config)
        named = {f"CLEARML_{name}": value for name, value in settings.items()}
        return named | {"HOME": str(folder)} | kept_on_loopback(address)

    def answer(self, path, body):
        call = path.partition("?")[0].rpartition("/")[2]
        requests = [json.loads(line) for line in body.splitlines() if line.startswith(b"{")]
        data = self._data(call, requests or [{}])
        return 200, {"meta": {"id": "", "trx": "", "result_code": 200, "result_subcode": 0, "result_msg": "OK",
                              "endpoint": {"name": call}}, "data": data}  # fmt: skip

    def _data(self, call, requests):
        request = requests[0]
        if call == "auth.login":
            parts = [{"alg": "HS256"}, {"exp": 2**32, "api_version": "2.23"}, {}]
            return {"token": ".".join(_in_base64(part) for part in parts)}
        if call == "projects.get_all":
            return {"projects": [{"id": "project", "name": "project"}]}
        if call == "tasks.create":
            task = f"task{len(self.curves)}"
            self.tasks[task] = {**request, "id": task, "status": "in_progress", "output": {}, "execution": {}}
            self.curves[task] = []
            return {"id": task}
        if call == "tasks.get_by_id":
            return {"task": self.tasks.get(request["task"])}
        if call == "tasks.get_all":
            return {"tasks": [self.tasks[task] for task in request.get("id", []) if task in self.tasks]}
        if call == "events.add_batch":
            for point in requests:
                if (point.get("metric"), point.get("variant")) == ("train", "loss"):
                    self.curves[point["task"]].append(point["iter"])
                    self.tasks[point["task"]]["last_iteration"] = point["iter"]
            return {"added": len(requests), "errors": 0}
        return {"updated": 1, "fields": {}}


def _in_base64(value):
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")
