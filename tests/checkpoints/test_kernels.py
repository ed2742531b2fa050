"""A resume says when the model's kernels are not those of the last attempt."""

import pytest

from tests import faults, tiny


@pytest.mark.skipif(not hasattr(tiny.transformers.PreTrainedModel, "use_kernels"), reason="no Hub kernels here")
def test_hub_kernels_that_were_turned_off(tmp_path):
    class WithKernels(tiny.transformers.LlamaForCausalLM):
        """Real ones would be fetched from the Hub, so this only claims to have them."""

        use_kernels = property(lambda model: True, lambda model, value: None)

        def set_use_kernels(self, *args, **kwargs):
            pass

    pause = faults.At("on_step_end", 1, faults.pause)
    tiny.ours(tmp_path, model=WithKernels(tiny.model().config), max_steps=2, save_steps=1, callbacks=[pause]).train()
    tiny.ours(tmp_path, max_steps=2, save_steps=1).train(resume_from_checkpoint=True)
    (change,) = faults.events(tmp_path, "setting_changed")
    assert (change["setting"], change["was"], change["now"]) == ("use_kernels", True, False)
