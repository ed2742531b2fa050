"""Real processes for tests of kills, signals and ranks, forked from a server that has done the slow imports once."""

import contextlib
import gc
import importlib.util
import multiprocessing
import os
import socket
import sys
import time
import traceback

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["tests.conftest", "robust_trainer.trainer", "robust_trainer.config", "tests.tiny", "tests.faults", "peft.tuners"]
    + ["transformers.models.llama.modeling_llama", "torch._dynamo", "torch.distributed.fsdp", "hypothesis"]
    + (["tests.deepspeed_ready"] if importlib.util.find_spec("deepspeed") else [])
)


def _main(function, args, kwargs, environment):
    gc.freeze()
    os.environ.update(environment)
    multiprocessing.current_process()._config.pop("daemon", None)
    multiprocessing.set_start_method("fork", force=True)
    code = 1
    try:
        function(*args, **kwargs)
        code = 0
    except SystemExit as exit:
        code = exit.code
    except KeyboardInterrupt:
        code = 130
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # An ordinary shutdown sometimes aborts in gloo after a good run.


def start(function, *args, environment=(), **kwargs):
    process = CONTEXT.Process(target=_main, args=(function, args, kwargs, dict(environment)), daemon=True)
    process.start()
    return process


def finish(*processes, timeout=90):
    """Their exit codes. One that is still running at the deadline is killed, and fails the test."""
    deadline = time.monotonic() + timeout
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    stuck = [process for process in processes if process.is_alive()]
    for process in stuck:
        process.kill()
    assert not stuck, "a process never ended"
    return [process.exitcode for process in processes]


def run(function, *args, **kwargs):
    return finish(start(function, *args, **kwargs))[0]


def free_port():
    with contextlib.closing(socket.create_server(("127.0.0.1", 0))) as probe:
        return probe.getsockname()[1]


def start_ranks(function, *args, ranks=2, nodes=1, **kwargs):
    """What torchrun does, without its imports."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": ranks}
    shared |= {"LOCAL_WORLD_SIZE": ranks // nodes, "LOCAL_SIZE": ranks // nodes}
    places = [{**shared, "RANK": rank, "LOCAL_RANK": rank % (ranks // nodes)} for rank in range(ranks)]
    return [start(function, *args, environment={k: str(v) for k, v in place.items()}, **kwargs) for place in places]


def run_ranks(function, *args, timeout=90, **kwargs):
    return finish(*start_ranks(function, *args, **kwargs), timeout=timeout)


def wait_for(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
