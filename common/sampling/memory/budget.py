"""The memory that a stage needs on one device, in bytes by part, from the settings and the model's shape."""

from dataclasses import dataclass, replace

from ...model_interface import Workload
from ...settings import StageSettings
from ..placement import local_placement
from .machine import GB, Machine
from .shapes import Shape, teacher_shape

Parts = dict[str, float]
USABLE = 0.92
"""The share of a GPU's memory that the estimate may fill. The rest is left for fragmentation."""
FOUR_BITS = 0.5 + 4 / 64
"""Bytes of a quantised weight, with its share of a block's scale."""


@dataclass(frozen=True)
class Budget:
    workload: Workload
    shape: Shape
    machine: Machine
    prompt: int
    """The longest prompt, in tokens."""
    bfloat16: bool
    evaluated: int = 256
    """Rows in an evaluation."""

    @property
    def _itemsize(self) -> int:
        """Bytes per activation value, or per frozen weight."""
        return 2 if self.bfloat16 else 4

    @property
    def _frozen(self) -> float:
        """Bytes of the frozen model. A quantised layer is dequantised while it is in use."""
        shape, width = self.shape, self._itemsize
        if not self.workload.settings.quantize:
            return width * shape.parameters
        return FOUR_BITS * shape.linear + width * (shape.parameters - shape.linear + shape.hidden * shape.inner)

    @property
    def _graphs(self) -> bool:
        return local_placement(self.workload.settings.engine, self.machine.gpu) == "graphs"

    @property
    def _episode(self) -> int:
        return self.prompt + self.workload.generated_tokens

    def supervised(self, stage: StageSettings, reference: bool = False) -> Parts:
        settings, examples = self.workload.settings, min(stage.micro_batch_size, stage.batch_size)
        if reference:  # A pair's replies are scored together.
            tokens = examples * (self.prompt + 2 * settings.max_new_tokens)
        else:
            tokens = max(self._episode, min(examples * self._episode, settings.pack_tokens))
        return self._resident(stage.lora_rank, reference) | self._update(stage.lora_rank, tokens)

    def reinforcement(self, engine: str) -> Parts:
        """The larger of an update and a rollout. `engine` is a `Placement`."""
        settings, (resident, update) = self.workload.settings, self._rl_parts()
        if engine == "server":
            return resident | update
        if engine == "graphs":  # Their memory stays through the update.
            return self._sampling(self.local_rows(trains=True), trains=True) | update
        if engine == "local":
            sampling = self._sampling(self.local_rows(trains=True), trains=True)
            return max(
                sampling, {part: size for part, size in sampling.items() if part != "sampling"} | update, key=total
            )
        vllm = {"vllm": self.vllm()}
        if settings.trl.vllm_enable_sleep_mode:  # Asleep, it keeps its graphs and kernels.
            return resident | max(update | {"vllm, asleep": GB}, vllm, key=total)
        return resident | update | vllm

    def evaluation(self) -> Parts:
        return self._sampling(self.local_rows(trains=False), trains=False)

    def teacher(self, shape: Shape, rows: int, turn: int) -> Parts:
        cache = rows * (self.prompt + turn) * shape.cache
        weights = self._itemsize * shape.parameters
        return {"runtime": self._runtime(), "weights": weights, "sampling": self._itemsize * cache}

    def vllm(self) -> float:
        """A colocated engine's memory: what training leaves free, up to what its sequences can use."""
        settings = self.workload.settings
        if share := settings.trl.vllm_gpu_memory_utilization:
            return share * self.machine.memory
        resident, update = self._rl_parts()
        taken = total(resident) + (0 if settings.trl.vllm_enable_sleep_mode else total(update))
        room = USABLE * self.machine.memory - taken
        return max(self.vllm_for(1), min(room, self.vllm_for(settings.sample_rows)))

    def vllm_rows(self) -> tuple[int, int]:
        """How many sequences of full length fit in a colocated engine, and how many it is given."""
        workload, settings = self.workload, self.workload.settings
        samples = workload.samples_per_problem
        tokens = (self.vllm() - self.vllm_for(0)) / (2 * self.shape.cache)
        given = min(settings.sample_rows, -(-settings.problems // self.machine.processes) * samples)
        return min(given, max(1, int(tokens / (self.prompt / samples + workload.generated_tokens)))), given

    def local_rows(self, trains: bool) -> int:
        """The local sampler's batch size: `sample_rows`, halved until it fits a GPU. Samples do not depend on it."""
        most = self.workload.settings.sample_rows
        longest = replace(self, prompt=self.workload.settings.max_prompt_tokens, evaluated=256)
        halved = (most >> times for times in range(most.bit_length() if self.machine.gpu else 0))
        room = USABLE * self.machine.memory
        if trains and self._graphs:
            room -= total(self._rl_parts()[1])
        return next((rows for rows in halved if total(longest._sampling(rows, trains)) <= room), most)

    def _sampling(self, rows: int, trains: bool) -> Parts:
        settings = self.workload.settings
        held = 4 if trains and not settings.lora_rank else self._itemsize
        turn = settings.eval.max_new_tokens or settings.max_new_tokens
        evaluating = self._decoding(rows, min(self.evaluated, 256), settings.eval.samples, turn, held)
        if not trains:
            return {"runtime": self._runtime(), "weights": self._frozen, "sampling": evaluating}
        copy = {"sampler's copy": self._weights(settings.lora_rank)} if self.machine.sharded else {}
        samples = self.workload.samples_per_problem
        rollout = self._decoding(rows, settings.problems, samples, settings.max_new_tokens, held)
        return self._rl_parts()[0] | copy | {"sampling": max(rollout, evaluating)}

    def vllm_for(self, sequences: int) -> float:
        """vLLM's weights, a KV cache for so many full sequences, and room for logits, graphs and one pass."""
        shape, settings = self.shape, self.workload.settings
        length = settings.trl.vllm_max_model_length or settings.max_prompt_tokens + self.workload.generated_tokens
        working = GB * (2.5 if shape.vision else 1.5) + 24 * settings.sample_rows * shape.vocabulary
        adapters = len(self.workload.policies) * shape.adapter(settings.lora_rank)
        return 2 * (shape.parameters + adapters + sequences * length * shape.cache) + working

    def _rl_parts(self) -> tuple[Parts, Parts]:
        workload, settings = self.workload, self.workload.settings
        problems = -(-settings.problems // (self.machine.processes * settings.minibatches))
        step = problems * (self.prompt + workload.samples_per_problem * settings.max_new_tokens)
        tokens = max(self._episode, min(settings.pack_tokens, step))
        policies = len(workload.policies)
        distill = settings.distill
        reference = workload.needs_reference or (distill.enabled and not distill.model)
        resident = self._resident(settings.lora_rank, reference, policies)
        if distill.enabled and distill.model:
            shards = self.machine.processes if self.machine.sharded else 1
            resident["teacher"] = self._itemsize * (teacher_shape(distill.model) or self.shape).parameters / shards
        return resident, self._update(settings.lora_rank, tokens, policies)

    def _runtime(self) -> float:
        return GB * (1.0 if self.machine.gpu else 0.7)

    def _trained(self, rank: int) -> int:
        frozen = 0 if self.workload.settings.train_vision else self.shape.vision
        return self.shape.adapter(rank) if rank else self.shape.parameters - frozen

    def _weights(self, rank: int, policies: int = 1) -> float:
        if rank:
            return self._frozen + 4 * policies * self.shape.adapter(rank)
        return 4 * policies * self.shape.parameters

    def _resident(self, rank: int, reference: bool, policies: int = 1) -> Parts:
        """The memory that stays allocated between steps."""
        machine = self.machine
        shards = machine.processes if machine.sharded else 1
        frozen = self.shape.parameters * (self._itemsize / shards if machine.sharded else 4)
        return {
            "runtime": self._runtime() + (GB if machine.gpu and machine.processes > 1 else 0),
            "weights": self._weights(rank, policies) / shards,
            "optimiser": 8 * policies * self._trained(rank) / shards,
            "reference": frozen if reference and not rank else 0,
            "DDP buckets": 4 * self._trained(rank) if machine.processes > shards else 0,
        }

    def _update(self, rank: int, tokens: int, policies: int = 1) -> Parts:
        shape, machine, width = self.shape, self.machine, self._itemsize
        shards = machine.processes if machine.sharded else 1
        attention = 2 * (shape.queries + shape.keys)
        if not machine.gpu:
            layer = width * (3 * shape.hidden + attention + 2 * shape.inner)
        else:  # Each adapter keeps a copy of its input.
            layer = 16 * shape.hidden + width * (2 * attention + 4 * shape.inner + (4 if rank else 2) * shape.hidden)
        if self.workload.settings.trl.gradient_checkpointing:
            kept = shape.layers * (width if rank or machine.sharded else 4) * shape.hidden + 1.5 * layer
        else:
            kept = shape.layers * layer
        logits = 12 * min(tokens, 4096) * min(shape.vocabulary, 32768) if machine.gpu else 0
        head = 0 if rank else 4 * shape.vocabulary * shape.hidden  # Its gradient, before that is added up.
        if machine.sharded:  # Whole while in use: two layers and the embeddings, with their gradients.
            copies = (width + (0 if rank else 4)) * (2 * shape.layer + shape.embeddings + shape.vision)
        else:
            copies = 2 * self._trained(rank) if self.bfloat16 else 0
        return {
            "gradients": 4 * policies * self._trained(rank) / shards + head,
            "activations": tokens * kept + logits,
            "working copies": copies,
        }

    def _decoding(self, most: int, prompts: int, samples: int, turn: int, weight_bytes: int) -> float:
        """The local sampler: KV caches of new tokens and of prompts, prefix cache, logits and repacked weights."""
        shape, machine = self.shape, self.machine
        prompts, context = -(-prompts // machine.processes), self._episode - turn
        rows, token = min(most, prompts * samples), self._itemsize * shape.cache
        room, turns = machine.memory / (8 if machine.gpu else 4), self.workload.generated_tokens > turn
        linear = self._itemsize * (shape.layers * shape.layer + shape.vocabulary * shape.hidden)
        prepared = (linear if weight_bytes > self._itemsize else 0) if machine.gpu else min(linear, 2 * GB)
        if self._graphs:  # One pool, with headroom.
            everything = token * prompts * (self.prompt + samples * self.workload.generated_tokens)
            running = token * (-(-rows // samples) * context + rows * turn)
            pool = min(everything, running + (room if turns else min(room, token * 512 * most)))
            return 1.25 * pool + prepared * len(self.workload.policies) + 24 * rows * shape.vocabulary
        # Keys are float32, and copied as they grow.
        generated = 1.5 * rows * turn * (4 + self._itemsize) / 2 * shape.cache
        prefilled = min(token * -(-rows // samples) * context, max(token * 256 * most, room / 2))
        prefix_cache = min(token * prompts * (context + samples * turn), room, room if turns else token * 512 * most)
        return generated + prefilled + prefix_cache + prepared + 16 * rows * shape.vocabulary


def total(parts: Parts) -> float:
    return sum(parts.values())


def advice(budget: Budget, stage: str, parts: Parts, rank: int) -> list[str]:
    """Ways to save memory, starting with those that do not change the result."""
    settings, machine, large = budget.workload.settings, budget.machine, 0.1 * total(parts)
    rl = stage == "rl"
    heavy, trains = parts.get("activations", 0) > large, "optimiser" in parts
    is_policy = trains or stage == "evaluation"  # Otherwise it is a teacher's.
    can_quantize = is_policy and parts["weights"] > large and not settings.quantize and not machine.sharded
    options = {
        "set trl.gradient_checkpointing=true": heavy and not settings.trl.gradient_checkpointing,
        f"lower pack_tokens{'' if rl else ' or its micro_batch_size'}": heavy,
        "lower sample_rows": parts.get("sampling", 0) > large,
        "set trl.vllm_enable_sleep_mode=true": "vllm" in parts and not settings.trl.vllm_enable_sleep_mode,
        "set trl.vllm_gpu_memory_utilization=null": "vllm" in parts and settings.trl.vllm_gpu_memory_utilization,
        "sample on other GPUs with trl.vllm_mode=server": "vllm" in parts or "sampler's copy" in parts,
        "launch on more GPUs with configs/fsdp2.yaml": machine.gpu and trains and len(budget.workload.policies) == 1,
        f"set {'' if rl else 'its '}lora_rank=16": trains and not rank,
        f"set quantize=4bit{'' if rank or not trains else ' with it'}": can_quantize,
        "take a smaller teacher": parts.get("teacher", 0) > large,
        "take a smaller model": True,
    }
    return [text for text, applies in options.items() if applies]
