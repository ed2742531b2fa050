"""trl 0.16 builds its padding-free token count on the CPU. A tensor that lies about its device stands in for a GPU."""

import pytest
import torch

from robust_trainer.compat import versions
from tests import tiny

pytestmark = pytest.mark.contract


class Elsewhere(torch.Tensor):
    @property
    def device(self):
        return torch.device("cuda")


def refusing_other_devices(trainer, monkeypatch):
    build, gather = torch.tensor, trainer.accelerator.gather

    def tensor(data, **options):
        is_count = isinstance(data, int) and "device" not in options
        return build(data, **options).as_subclass(Elsewhere) if is_count else build(data, **options)

    def strict_gather(value):
        if value.device != trainer.accelerator.device:
            raise ValueError("gather got a tensor on another device")
        return gather(value)

    monkeypatch.setattr(torch, "tensor", tensor)
    trainer.accelerator.gather = strict_gather
    return trainer


@pytest.mark.skipif("padding_free" not in tiny.STOCK_FIELDS, reason="this trl has no padding_free")
def test_counts_are_built_on_the_accelerators_device(tmp_path, monkeypatch):
    options = {"padding_free": True, "max_length": None}
    reference = tiny.trained(tiny.stock(tmp_path / "stock", **options))
    if versions.COUNT_WITHOUT_DEVICE:
        with pytest.raises(ValueError, match="another device"), monkeypatch.context() as patch:
            refusing_other_devices(tiny.stock(tmp_path / "stock", **options), patch).train()
    options["accept_findings"] = ["rows_leak"]  # Old stacks' rows do leak, and the cure would pad them.
    ours = tiny.trained(refusing_other_devices(tiny.ours(tmp_path, **options), monkeypatch))
    assert tiny.same_weights(ours, reference)
    assert ours.state.log_history[-2]["num_tokens"] == reference.state.log_history[-2]["num_tokens"]
