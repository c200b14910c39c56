"""The eager decoder can be paused, with each kind of layer."""

import kit
import pytest
from grpo_recipes.common.sampling.decoding.eager import EagerDecoder
from pausing import check_pausing


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5_text"])
def test_paused_requests_resume_beside_new_ones(models, name):
    check_pausing(kit.load_policies(models(name)), EagerDecoder)
