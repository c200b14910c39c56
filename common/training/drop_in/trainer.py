"""`from grpo_recipes import GRPOTrainer`: TRL's trainer on our sampler and token tree.

Data, rewards, advantages, losses and logs stay TRL's own code. `test_drop_in.py` names each private part that this
relies on.
"""

import copy
import functools
from collections import defaultdict
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.distributed as dist
import trl
from accelerate.utils import gather_object
from torch import Tensor

from ...samples import Conversation, Prompt, Sample
from ...sampling.decoding.eager import EagerDecoder
from ...sampling.decoding.engine import generate
from ...sampling.decoding.loop import Decoder
from ...sampling.generation import Request, Sampling
from ...sampling.graph_probe import graph_decoder
from ...sampling.placement import local_placement
from ...sampling.probe import enable_sharing
from ...scoring.network import Network
from ...scoring.packing import Pack, each_pack, make_packs
from ...scoring.score import Scored, score
from ...system.allocator import keeping_freed_memory
from ...system.errors import UserError, log
from ...text.chat import Chat
from . import options
from .batches import Batch, PaddedRows, Pictures, Values, by_sample, has_router, pictures_of, score_only

STOCK_TOP_K = 50
"""What transformers takes where neither the trainer nor the model names one."""


class _Chat(Chat):
    """TRL tokenises the prompts, so a text model needs no template, not even for the probe at start-up."""

    def _render(self, conversation: Conversation, *args: Any, **kwargs: Any) -> str:
        return (
            super()._render(conversation, *args, **kwargs)
            if self.sees_images
            else "".join(m.text for m in conversation)
        )


class GRPOTrainer(trl.GRPOTrainer):
    """`trl.GRPOTrainer`, with the same arguments, that computes each distinct token once.

    What it does not take on runs as in TRL, with a notice that names the option. `left_to_stock` lists those.
    The one further argument, `engine`, is `auto`, `local` or `graphs`, as the setting of that name.
    """

    @functools.wraps(trl.GRPOTrainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, engine: str = "auto", **kwargs: Any) -> None:
        if engine not in ("auto", "local", "graphs"):
            raise UserError(f"engine={engine!r} is not one of auto, local and graphs. For vLLM, set use_vllm.")
        super().__init__(*args, **kwargs)
        self.left_to_stock: list[str] = []
        self._samples_on_tree = self._scores_on_tree = self._whole_steps = False
        self._pictures: Pictures | None = None
        self._decoder: Decoder | None = None
        """During a rollout, what its turns have in common."""
        self._graphs: Decoder | None = None
        """The decoder on CUDA graphs, which outlives a rollout."""
        self._as_stock = False
        """Whether the rows at hand are left to stock, for their images."""
        self._known_scores: Values | None = None
        self._computed_ahead: list[Values] = []
        self._passes_left = 0
        if not self._supports(options.against_everything(self), "everything runs as in stock TRL"):
            return
        chat = _Chat(self.processing_class, template_kwargs=self.chat_template_kwargs)
        chat.visual_ids = {self.model.config.image_token_id} if self._is_vlm else set()
        bfloat16 = self.accelerator.mixed_precision == "bf16" or self.model.dtype == torch.bfloat16
        self._network = Network(self.model, chat, bfloat16)
        enable_sharing(self._network, training=True)
        if not self._supports([] if self._network.shares else ["this model"], "everything runs as in stock TRL"):
            return
        self._reference = self.ref_model and self._network.twin(self.accelerator.unwrap_model(self.ref_model))
        self._samples_on_tree = self._supports(options.against_sampling(self), "sampling runs as in stock TRL")
        if self._samples_on_tree and local_placement(engine, self.model.device.type == "cuda") == "graphs":
            rows = self.args.generation_batch_size // self.accelerator.num_processes
            self._graphs = graph_decoder(self._network)(self._network, max(rows, self.args.per_device_eval_batch_size))
        self._scores_on_tree = self._supports(options.against_scoring(self), "scoring runs as in stock TRL")
        self._whole_steps = self._scores_on_tree and self._supports(
            options.against_whole_steps(self, GRPOTrainer), "prompts are shared only within each of stock TRL's passes"
        )

    @functools.wraps(trl.GRPOTrainer.train)
    def train(self, *args: Any, **kwargs: Any) -> Any:
        with keeping_freed_memory(self.args.device.type == "cpu"):
            return super().train(*args, **kwargs)

    def _supports(self, obstacles: list[str], outcome: str) -> bool:
        self.left_to_stock += (new := [name for name in obstacles if name not in self.left_to_stock])
        if new and self.accelerator.is_main_process:
            log.warning(f"grpo_recipes.GRPOTrainer does not take on {', '.join(new)}, so {outcome}.")
        return not obstacles

    # Sampling

    def _generate_single_turn(self, prompt_ids: list[list[int]], images: Any, *args: Any, **kwargs: Any) -> tuple:
        if (
            not self._samples_on_tree
            or kwargs.get("has_tool_images")
            or (any(images or ()) and not self._network.shares_images)
        ):
            return super()._generate_single_turn(prompt_ids, images, *args, **kwargs)
        network, given = self._network, options.generation_settings(self)
        ends = given["eos_token_id"]
        network.chat.stop_ids = {*self.eos_token_ids, *([ends] if isinstance(ends, int) else ends)}
        network.suppressed = set(given.get("suppress_tokens", ()))
        sampling = Sampling(
            given["max_new_tokens"],
            given["temperature"],
            given.get("top_p", 1.0),
            given.get("top_k", STOCK_TOP_K),
            min_new_tokens=given.get("min_new_tokens", 0),
        )
        prompts = map(Prompt, map(tuple, prompt_ids), pictures_of(images, len(prompt_ids)))
        seeds = torch.randint(2**62, (len(prompt_ids),)).tolist()  # Checkpoints keep torch's random state.
        if not self._decoder:
            network.weights_changed()
        requests = list(map(Request, prompts, seeds))
        completions = generate(network, requests, sampling, max(1, len(requests)), self._decoder)
        return [completion.ids for completion in completions], None, None

    def _generate(self, prompts: list) -> tuple:
        # The model's generation_config may have changed since the trainer was made.
        self._samples_on_tree = self._samples_on_tree and self._supports(
            options.against_sampling(self), "sampling runs as in stock TRL"
        )
        if self._samples_on_tree:
            self._network.weights_changed()
            self._decoder = self._graphs or EagerDecoder(self._network, max(1, len(prompts)))
        try:
            generated = super()._generate(prompts)
        finally:
            if self._decoder:
                self._decoder.reset()
            self._decoder = None
        images, from_tools = generated[7], any(generated[8] or ())
        if self._scores_on_tree and self._is_vlm:
            obstacles = ["images from tools"] * from_tools
            obstacles += ["this model's images"] * (any(images or ()) and not self._network.shares_images)
            self._as_stock = not self._supports(
                sorted(set(gather_object(obstacles))), "those rollouts run as in stock TRL"
            )
        self._pictures = pictures_of(images, len(prompts)) if images and self._scores_on_tree else None
        return generated

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        batch = super()._generate_and_score_completions(inputs)
        if self._as_stock:
            return batch | {"as_stock": [True] * len(inputs)}
        return batch | {"pictures": self._pictures} if self._pictures else batch

    # Scoring

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if self._known_scores is not None:
            return self._known_scores
        ours = any(model is known for known in (self.model, self.model_wrapped, self.ref_model))
        unseen = kwargs.get("pixel_values") is not None and not self._pictures
        if not (self._scores_on_tree and ours) or self._as_stock or unseen:
            return super()._get_per_token_logps_and_entropies(
                model, input_ids, attention_mask, logits_to_keep, batch_size, compute_entropy, *args, **kwargs
            )
        network = self._reference if model is self.ref_model else self._network
        routing, support = kwargs.get("compute_aux_loss", False) and has_router(self.model), kwargs.get("sampling_mask")
        rows = PaddedRows(input_ids, attention_mask, logits_to_keep, self._pictures, self.temperature, routing, support)
        samples, budget = list(rows.samples), (batch_size or len(input_ids)) * rows.tokens
        if torch.is_grad_enabled() and samples:
            scored = by_sample(samples, score(network, samples, compute_entropy, routing=routing, support=rows.support))
        else:
            scored = score_only(network, samples, budget, compute_entropy, routing, rows.support)
        logprobs, entropy, router_loss = rows.padded(scored, scored)
        if torch.is_grad_enabled() and not samples:
            logprobs.requires_grad_()
        return logprobs, entropy if compute_entropy else None, router_loss

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple:
        """Called once before each optimiser step."""
        batches, count = super().get_batch_samples(*args, **kwargs)
        self._passes_left, self._computed_ahead = len(batches), []
        return batches, count

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        """A step's first micro-batch computes the gradient of all of them. TRL's later calls only log."""
        self._pictures, self._as_stock = inputs.get("pictures"), "as_stock" in inputs
        if self._whole_steps and not self._as_stock and (coming := self._coming()) and coming[0] is inputs:
            self._computed_ahead = self._computed_ahead or self._backward(coming)
            values = self._computed_ahead.pop(0)
            self._known_scores = values._replace(logprobs=values.logprobs.clone().requires_grad_())
        try:
            return super().compute_loss(model, inputs, *args, **kwargs)
        finally:
            self._known_scores = None

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        loss = super().training_step(model, inputs, num_items_in_batch)
        self._passes_left -= 1
        if self._scores_on_tree and self.accelerator.sync_gradients:
            self._finish_gradient()
        return loss

    def _coming(self) -> list[Batch]:
        """The batches of this optimiser step's remaining passes, up to the next rollout."""
        if self._buffered_inputs is None or not self.model.training:
            return []
        period = self.args.steps_per_generation * self.num_iterations
        count = min(self._passes_left, period - self._step % period)
        return [self._buffered_inputs[(self._step + i) % self.args.steps_per_generation] for i in range(count)]

    def _backward(self, batches: list[Batch]) -> list[Values]:
        """Each pack goes forward and backward once, whichever batches its rows are in. Returns each batch's values.

        A row's gradient depends on no other row's values, so a batch's loss is taken with zeros for rows elsewhere.
        Only a router's loss needs something of them, the experts that they chose, which takes a forward pass.
        """
        network, routing = self._network, self.aux_loss_enabled and has_router(self.model)
        padded = [PaddedRows.of(batch, self.temperature, routing) for batch in batches]
        budget = max(len(rows.mask) * rows.tokens for rows in padded)  # No pass holds more than one of stock's.
        support = {sample: allowed for rows in padded for sample, allowed in rows.support.items()}
        advantages = {
            s: b["advantages"][i] for b, rows in zip(batches, padded, strict=True) for s, i in rows.samples.items()
        }
        always = self.beta or self._entropy_bonus_enabled or routing
        moved = {sample.prompt for sample, advantage in advantages.items() if always or advantage.any()}
        first = [sample for sample in advantages if routing or sample.prompt not in moved]
        found: dict[Sample, Scored] = score_only(network, first, budget, True, routing, support)

        def forward(pack: Pack) -> Tensor:
            scored = score(network, pack, entropy=True, routing=routing, support=support)
            in_pack = by_sample(pack.samples, scored)
            for sample, values in in_pack.items():
                found.setdefault(sample, Scored(values.logprobs.detach(), cast(Tensor, values.entropy).detach()))
            losses = [
                self._quiet_loss(batch, rows.padded(in_pack, found))
                for batch, rows in zip(batches, padded, strict=True)
                if not in_pack.keys().isdisjoint(rows.samples)
            ]
            return sum(losses, 0 * scored.logprobs.sum())

        trained = [sample for sample in advantages if sample.prompt in moved]
        each_pack(make_packs(network, trained, budget, routing=routing), forward)
        return [rows.padded(found, found) for rows in padded]

    def _quiet_loss(self, batch: Batch, values: Values) -> Tensor:
        """TRL's loss, on a copy of the trainer that logs nothing and waits for no other process."""
        quiet = copy.copy(self)
        quiet._known_scores = (
            values if self._entropy_bonus_enabled else values._replace(entropy=values.entropy.detach())
        )
        quiet._metrics = {"train": defaultdict(list)}
        quiet.accelerator = SimpleNamespace(
            num_processes=self.accelerator.num_processes,
            sync_gradients=False,
            gather=lambda tensor: tensor,
            gather_for_metrics=lambda tensor: tensor,
            reduce=lambda tensor, reduction: tensor,
        )
        return trl.GRPOTrainer._compute_loss(quiet, self.model, batch)

    def _finish_gradient(self) -> None:
        """Our passes go around DDP's wrapper, so their gradient is averaged here."""
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        processes = self.accelerator.num_processes
        if processes > 1 or all(parameter.grad is None for parameter in parameters):
            for parameter in parameters:
                if parameter.grad is None:  # A tied step still advances AdamW.
                    parameter.grad = torch.zeros_like(parameter)
        if processes > 1:
            for request in [dist.all_reduce(p.grad.div_(processes), async_op=True) for p in parameters]:
                request.wait()
        self._network.weights_changed()
