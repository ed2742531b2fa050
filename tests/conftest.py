import functools
import gc
import importlib.metadata
import os

os.environ.update(
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    GLOO_SOCKET_IFNAME="lo",
    DS_ACCELERATOR="cpu",
)

import pytest

# accelerate and trl read the same packages' metadata for each trainer and each save, a tenth of a small run's time.
importlib.metadata.metadata = functools.cache(importlib.metadata.metadata)
importlib.metadata.version = functools.cache(importlib.metadata.version)


@pytest.fixture(autouse=True)
def _own_environment():
    """transformers 4 passes the precision to accelerate in the environment, where it would outlive the test."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


def in_contract(cases, *chosen):
    """For ``parametrize``, where all of the cases would make the contract suite too slow."""
    return [pytest.param(case, marks=[pytest.mark.contract] * (case in chosen)) for case in cases]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs CUDA")


def pytest_collection_finish():
    gc.freeze()  # Every train() collects garbage, and would walk all that was imported each time.
