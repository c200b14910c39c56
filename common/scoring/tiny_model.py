"""Building a recipe's tiny model: a tokenizer, a small Llama or LLaVA, and a supervised warm-up."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from filelock import FileLock
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from ..stages import TinyModel
from ..system.errors import log
from ..system.files import cache_folder, replacing_folder
from ..text.chat import Chat
from .network import Network
from .score import score

VERSION = 1
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}<image>{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SPECIAL = ["<|pad|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>", "<image>"]


def tiny_folder(spec: TinyModel) -> Path:
    """The cached model, built on first use. It does not depend on a run's seed."""
    texts = [message.text for i in range(1000) for message in spec.conversation(i)]
    shape = replace(spec, conversation=list)  # type: ignore[arg-type]
    key = hashlib.sha256(repr((VERSION, shape, texts, transformers.__version__)).encode()).hexdigest()
    folder = cache_folder() / "tiny" / key[:16]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            log.info(f"Building the tiny model ({spec.steps} warm-up steps). It is cached for later runs.")
            processor = build_processor(texts, spec)
            torch.manual_seed(0)
            model = build_model(processor, spec)
            _warm_up(model, Chat(processor), spec)
            with replacing_folder(folder) as partial:
                model.save_pretrained(partial)
                processor.save_pretrained(partial)
    return folder


def build_processor(texts: list[str], spec: TinyModel) -> Any:
    """Byte-level BPE, so that any text can be read, with every digit a token of its own."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"\d| ?[^\s\d]+\n?|\s"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=spec.vocabulary, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(texts, trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<|pad|>", eos_token="<|end|>", chat_template=TEMPLATE
    )
    if not spec.image_size:
        return tokenizer
    images = transformers.CLIPImageProcessorPil(
        size={"shortest_edge": spec.image_size},
        crop_size={"height": spec.image_size, "width": spec.image_size},
    )
    return transformers.LlavaProcessor(
        images,
        tokenizer,
        patch_size=spec.patch_size,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE,
    )


def build_model(processor: Any, spec: TinyModel) -> Any:
    tokenizer = getattr(processor, "tokenizer", processor)
    text = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=spec.hidden,
        intermediate_size=spec.hidden * 8 // 3 // 16 * 16,
        num_hidden_layers=spec.layers,
        num_attention_heads=max(1, spec.hidden // 32),
        max_position_embeddings=32768,
        initializer_range=spec.init_std,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    if not spec.image_size:
        return transformers.LlamaForCausalLM(text)
    vision = transformers.CLIPVisionConfig(
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=spec.image_size,
        patch_size=spec.patch_size,
    )
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=text,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_seq_length=(spec.image_size // spec.patch_size) ** 2,
        vision_feature_layer=-1,
        tie_word_embeddings=True,
    )
    return transformers.LlavaForConditionalGeneration(config)


def _warm_up(model: Any, chat: Chat, spec: TinyModel) -> None:
    network = Network(model, chat)
    network.shares = True
    optimizer = torch.optim.AdamW(model.parameters(), spec.learning_rate, betas=(0.9, 0.98), fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, spec.steps // 20, spec.steps)
    for step in range(spec.steps):
        numbers = range(step * spec.batch_size, (step + 1) * spec.batch_size)
        (-score(network, [chat.demonstration(spec.conversation(i)) for i in numbers]).logprobs.mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
