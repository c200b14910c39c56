"""What a checkpoint holds of a pending rollout. `test_vllm.py` runs the lag against a real server."""

import json
from dataclasses import fields

import kit
import numpy as np
from grpo_recipes.common.samples import Group, Sample
from grpo_recipes.common.text.chat import Chat
from grpo_recipes.common.training import lag


def test_groups_come_back_as_they_were_with_their_images():
    samples = kit.pack_for(Chat(kit.build("idefics3")[0]))
    for sample in samples:
        sample.sampler_logprobs, sample.segments = np.random.default_rng(0).random(sample.length), np.arange(3)
        sample.reward, sample.info = np.float32(0.5), {"rewards": {"a": None}}
    samples.append(samples[0].under(samples[-1].prompt))
    samples[1].source = object()
    (group,) = lag._read(json.loads(json.dumps(lag._written([Group("7", samples, "judge", info={"turn": 1})]))))
    assert (group.problem, group.name, group.info) == ("7", "judge", {"turn": 1})
    for before, after in zip(samples, group.samples, strict=True):
        for field in (field for field in fields(Sample) if field.name != "source"):
            np.testing.assert_equal(getattr(after, field.name), getattr(before, field.name))
        assert after.prompt.unexpanded == before.prompt.unexpanded and after.segments.dtype == before.segments.dtype
        images = [[picture.load().tobytes() for picture in sample.prompt.pictures] for sample in (before, after)]
        assert images[0] == images[1]
    assert group.samples[-1].prompt.pictures and group.samples[0].prompt is group.samples[1].prompt
