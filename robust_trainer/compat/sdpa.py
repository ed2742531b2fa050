"""Tells which of torch's attention kernels a model would get on a GPU."""

import torch

from .adapter import TrainerAdapter
from .versions import installed


def needs_mask_to_be_fused(adapter: TrainerAdapter) -> bool:
    """Whether attention without a mask would get the plain kernel, whose memory is quadratic.

    Without one, transformers leaves grouped keys to torch. Of the fused kernels only flash takes those.
    """
    config = adapter.text_config
    device = adapter.trainer.args.device
    heads = getattr(config, "num_attention_heads", 1)
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    has_grouped_keys = key_heads != heads and installed("torch").release >= (2, 5)
    if device.type != "cuda" or adapter.attention != "sdpa" or not has_grouped_keys:
        return False
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    query, key = (
        torch.empty(1, count, 8, width, dtype=adapter.compute_dtype, device=device, requires_grad=True)
        for count in (heads, key_heads)
    )
    causal_and_grouped = torch.backends.cuda.SDPAParams(query, key, key, None, 0.0, True, True)
    return not torch.backends.cuda.can_use_flash_attention(causal_and_grouped)
