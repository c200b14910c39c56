"""`--reward model:NAME`, or a reward model given as an object: a sequence classifier with one output."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import Any

from ..grading.rewards import Classifier, Reply, Reward
from ..settings import Settings
from ..system.errors import RunError, UserError, first_line, log
from ..task import Step
from ..weights import fingerprint
from ..weights.locating import model_files


class ModelReward(Reward):
    """The weights of a named model are loaded at the first score."""

    none_is_failure = True

    def __init__(self, name: str, source: str | Classifier, settings: Settings) -> None:
        self.name, self.source, self.settings = name, source, settings
        self._warn = cache(log.warning)
        if isinstance(source, Classifier):
            self._loaded  # noqa: B018
        else:
            try:
                model_files(source)
            except UserError as error:
                raise UserError(f"--reward model:{source}: {error}") from error

    def fingerprint(self) -> object:
        source = self.source
        return fingerprint.of_source(source) if isinstance(source, str) else fingerprint.of_module(source.model)

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        from ..weights.loading import load_reward_model

        trusted = self.settings.trl.trust_remote_code
        model, tokenizer = (
            load_reward_model(self.source, trusted) if isinstance(self.source, str) else self._given(self.source)
        )
        if (outputs := model.config.num_labels) != 1:
            raise UserError(
                f"The reward model {self.name} has {outputs} outputs, and a reward is one number. Load one with "
                "num_labels=1, or write a reward function that picks the output."
            )
        return model, tokenizer

    def _given(self, given: Classifier) -> tuple[Any, Any]:
        from transformers import AutoTokenizer

        from ..weights.integrity import check_finite

        model, tokenizer = given.model, given.tokenizer
        if model.can_generate():
            raise UserError(f"The reward {self.name} writes text. Load it with AutoModelForSequenceClassification.")
        check_finite(model, f"The reward model {self.name}")
        try:
            tokenizer = tokenizer or AutoTokenizer.from_pretrained(
                model.config.name_or_path, trust_remote_code=self.settings.trl.trust_remote_code
            )
        except (OSError, ValueError) as error:
            raise UserError(
                f"The reward model {self.name} names no tokenizer that loads ({first_line(error)}). "
                "Give it as reward_processing_classes."
            ) from error
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id  # By which it finds a row's last token.
        return model, tokenizer

    def score(self, groups: Sequence[Sequence[Reply]], step: Step) -> list[float | None]:
        import torch

        model, tokenizer = self._loaded
        rows = [self._encoded(reply) for group in groups for reply in group]
        limit = min(
            tokenizer.model_max_length, getattr(model.config.get_text_config(), "max_position_embeddings", 2**31)
        )
        lengths = {place: size for place, row in enumerate(rows) if (size := len(row["input_ids"])) <= limit}
        step.tally.add(f"reward_failed/{self.name}", len(rows) - len(lengths), len(rows))
        if len(lengths) < len(rows):
            self._warn(f"Conversations over the {limit:,} tokens that {self.name} reads are unscored, and counted.")
        scores: dict[int, float] = {}
        modes = {module: module.training for module in model.modules()}
        try:
            for batch in _batches(lengths, self.settings.pack_tokens):
                inputs = tokenizer.pad([rows[place] for place in batch], padding_side="right", return_tensors="pt")
                with torch.no_grad():
                    values = model.eval()(**inputs.to(model.device)).logits[:, 0].float()
                if not values.isfinite().all():
                    raise RunError(f"The reward model {self.name} gave a score that is not finite. Give another one.")
                scores.update(zip(batch, values.tolist(), strict=True))
        finally:
            for module, training in modes.items():
                module.training = training
        return [scores.get(place) for place in range(len(rows))]

    def _encoded(self, reply: Reply) -> Any:
        """Tokenize with the chat template. Without one, as a sentence pair for an encoder, or else as plain text."""
        tokenizer = self._loaded[1]
        prompt = [message.as_dict() for message in reply.conversation()]
        completion = [m | {"content": self._inert(m.get("content") or "")} for m in reply.as_messages()[1]]
        if tokenizer.chat_template:
            options = self.settings.chat_template_kwargs
            texts = [tokenizer.apply_chat_template([*prompt, *completion], tokenize=False, **options)]
        else:
            texts = ["\n".join(message["content"] for message in turns) for turns in (prompt, completion)]
        pair = len(texts) == 2 and tokenizer.cls_token is not None
        return tokenizer(*(texts if pair else ["".join(texts)]), add_special_tokens=pair, verbose=False)

    @cached_property
    def _control(self) -> re.Pattern[str]:
        tokens = (token.content for token in self._loaded[1].added_tokens_decoder.values() if token.special)
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    def _inert(self, text: str) -> str:
        """Break up special tokens, so that a reply cannot inject further turns for the reward model."""
        return self._control.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)


def _batches(lengths: dict[int, int], tokens: int) -> Iterator[list[int]]:
    """Batches of rows of similar length, each with at most `tokens` after padding unless a single row has more."""
    places = sorted(lengths, key=lambda place: -lengths[place])
    while places:
        count = max(1, tokens // max(1, lengths[places[0]]))
        yield places[:count]
        places = places[count:]
