"""A hub that is down is no mistake of the user's. The hub here is a server on loopback."""

import http.server
import threading

import pytest

from robust_trainer.cli import main
from tests import processes


def launch(folder, endpoint, asked_for):
    import datasets
    import huggingface_hub.constants
    import huggingface_hub.file_download
    import transformers.utils.hub

    # These have read the environment long before this process was forked.
    huggingface_hub.constants.HF_HUB_OFFLINE = transformers.utils.hub._is_offline_mode = False
    datasets.config.HF_HUB_OFFLINE = datasets.config.HF_DATASETS_OFFLINE = False
    huggingface_hub.constants.ENDPOINT = datasets.config.HF_ENDPOINT = endpoint
    for module in (huggingface_hub.constants, huggingface_hub.file_download):  # Older releases keep a copy.
        module.HUGGINGFACE_CO_URL_TEMPLATE = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    huggingface_hub.utils._http.time.sleep = lambda _: None
    (folder / "rows.jsonl").write_text('{"text": "a"}\n')
    data = "team/absent" if asked_for == "data" else str(folder / "rows.jsonl")
    flags = {"model_name_or_path": "team/absent", "dataset_name": data, "output_dir": folder, "report_to": "none"}
    raise SystemExit(main(["sft", "--use_cpu", *(f"--{name}={value}" for name, value in flags.items())]))


@pytest.mark.parametrize("asked_for", ["model", "data"])
@pytest.mark.parametrize(("answer", "code"), [(503, 1), (None, 1), (404, 2)])
def test_an_outage_exits_1_and_a_wrong_name_2(tmp_path, asked_for, answer, code):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(answer)
            self.send_header("X-Error-Code", "RepoNotFound" if answer == 404 else "")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port if answer else processes.free_port()}"
        assert processes.run(launch, tmp_path, endpoint, asked_for) == code
        hub.shutdown()
