"""Small tokenizers with the chat templates and control tokens of model families that call tools."""

from functools import cache
from importlib import resources

from families import build_tokenizer
from grpo_recipes.common.samples import Sample
from grpo_recipes.common.text.chat import Chat

QWEN = ["<|im_end|>", "<|im_start|>"]
QWEN_TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
GLM = ["<|endoftext|>", "<|user|>", "<|observation|>", "<|assistant|>", "<|system|>", "[gMASK]", "<sop>"]
GLM_TAGS = [*QWEN_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
LLAMA = ["<|eot_id|>", "<|eom_id|>", "<|python_tag|>", "<|start_header_id|>", "<|end_header_id|>"]
HARMONY = ["<|return|>", "<|call|>", "<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"]
GEMMA = ["<turn|>", "<|turn>", "<|tool_response>", "<tool_response|>", "<|tool_call>", "<tool_call|>"]
GEMMA += ["<|tool>", "<tool|>", "<|channel>", "<channel|>", '<|"|>']
FAMILIES = {  # TRL's template, its special tokens, and the tags that are ordinary added tokens
    "plain": (None, [], []),
    "qwen2_5": ("qwen2_5", QWEN, []),
    "qwen3": ("qwen3", QWEN, QWEN_TAGS),
    "qwen3_5": ("qwen3_5_think", QWEN, QWEN_TAGS),
    "qwen3_5_nothink": ("qwen3_5_nothink", QWEN, []),
    "qwen3_coder": ("qwen3_coder", QWEN, QWEN_TAGS),
    "glm": ("glm4moe", GLM, GLM_TAGS),
    "glm_in_text": ("glm4moe", GLM, []),
    "glm4_7": ("glm4_7", GLM, GLM_TAGS),
    "llama3_1": ("llama3_1", LLAMA, []),
    "llama3_2": ("llama3_2", LLAMA, []),
    "gptoss": ("gptoss", HARMONY, []),
    "gemma4": ("gemma4", GEMMA, []),
    "gemma4_large": ("gemma4_v10", GEMMA, []),
}


@cache
def family_chat(family):
    template, special, tags = FAMILIES[family]
    tokenizer = build_tokenizer()
    if template:
        tokenizer.add_special_tokens({"eos_token": special[0], "extra_special_tokens": special})
        tokenizer.add_tokens(tags)
        tokenizer.chat_template = (resources.files("trl") / "chat_templates" / f"{template}.jinja").read_text()
    chat = Chat(tokenizer, stop_ids=tokenizer.convert_tokens_to_ids(GLM[:3]) if special is GLM else ())
    chat.use_tools()
    return chat


def turn(chat, conversation, written):
    """A sampled turn, from its ids or from its text with control tokens."""
    ids = chat.encode(written) if isinstance(written, str) else written
    return Sample(chat.prompt(conversation), ids, [True] * len(ids), chat.decode(ids))


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}
