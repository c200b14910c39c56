"""The command line under FSDP2 on CPUs, as `configs/fsdp2.yaml` launches it. Commands are separated by `--and`.

Accelerate shards only on accelerators. Past that one switch, everything is its own code and transformers'.
"""

import itertools
import os
import sys
from pathlib import Path

import yaml
from accelerate import DistributedType, PartialState, accelerator
from accelerate.state import AcceleratorState
from grpo_recipes.common.system import world


def shard_on_cpus():
    shipped = yaml.safe_load((Path(__file__).parents[2] / "configs" / "fsdp2.yaml").read_text())["fsdp_config"]
    os.environ |= {name.upper(): str(value) for name, value in shipped.items()} | {"ACCELERATE_USE_FSDP": "true"}
    world.sharded = lambda: True
    original = AcceleratorState.__init__

    def initialise(state, *args, fsdp_plugin=None, **kwargs):
        original(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin
            if state._mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state._mixed_precision)

    def prepare(self, model, shard=accelerator.fsdp2_prepare_model):
        policy = self.state.fsdp_plugin.mixed_precision_policy
        print(f"Sharded in {policy and policy.param_dtype}.", file=sys.stderr)
        return shard(self, model)

    AcceleratorState.__init__, accelerator.fsdp2_prepare_model = initialise, prepare


if __name__ == "__main__":
    shard_on_cpus()
    from grpo_recipes.cli import main

    for separator, words in itertools.groupby(sys.argv[1:], "--and".__eq__):
        if not separator:
            try:
                main(list(words))
            except SystemExit as stop:
                if stop.code:
                    raise
