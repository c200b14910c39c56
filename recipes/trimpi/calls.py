"""The tool-call score: 0.5 · (exact name) + 0.5 · (mean argument score).

A `bbox` scores its intersection over union, and an `expression` scores by its value. The arguments in `EXACT` must be
equal. Any other scores its word-overlap F1, or its BERTScore when `similarity_model` is set.
"""

import ast
import json
import math
import operator
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from statistics import fmean
from typing import Any, NamedTuple

from ...common.system.errors import UserError, first_line

Similarity = Callable[[str, str], float]
EXACT = ("image", "position", "color", "k", "top1")
MAX_EXPRESSION = 1000
_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., float]] = {
    name: getattr(math, name)
    for name in ("sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tan", "floor", "ceil", "pow", "radians")
} | {"abs": abs, "min": min, "max": max, "round": lambda x, digits=0: round(x, int(digits))}


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]

    def text(self) -> str:
        return json.dumps(self._asdict(), ensure_ascii=False)


def parse_json(text: str) -> Any:
    """A JSON object or list, or None. An object's outer braces may be missing, as when a box supplies them."""
    with suppress(ValueError, RecursionError):
        return json.loads(text if text.startswith(("{", "[")) else f"{{{text}}}") if text else None


def parse_call(text: str) -> Call | None:
    match parse_json(text.lstrip(" \t\r\n")):
        case {"name": str(name), "arguments": dict(arguments)}:
            return Call(name, arguments)
    return None


def evaluate_expression(text: str) -> float | None:
    """Arithmetic on floats, so that nothing can run long. None for anything else; no code is executed."""

    def name_of(node: ast.AST) -> str:
        match node:
            case ast.Name(name) | ast.Attribute(ast.Name("math"), name):
                return name
        raise ValueError

    def value(node: ast.AST) -> float:
        match node:
            case ast.Constant(int() | float() as number):
                return float(number)
            case ast.BinOp(left, op, right):
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.UnaryOp(op, operand):
                return _OPERATORS[type(op)](value(operand))
            case ast.Call(function, arguments, []):
                return float(_FUNCTIONS[name_of(function)](*map(value, arguments)))
        return {"pi": math.pi, "e": math.e}[name_of(node)]

    try:
        result = value(ast.parse(text.strip(), mode="eval").body) if len(text) <= MAX_EXPRESSION else math.nan
    except (SyntaxError, ValueError, KeyError, TypeError, ArithmeticError, RecursionError, MemoryError):
        return None
    return result if math.isfinite(result) else None


def box_overlap(first: Any, second: Any) -> float:
    """Intersection over union of two boxes (x1, y1, x2, y2), given as lists or as text."""
    a, b = ([float(n) for n in re.findall(r"-?\d+(?:\.\d+)?", str(box))] for box in (first, second))
    if len(a) != 4 or len(b) != 4:
        return 0.0

    def area(x1: float, y1: float, x2: float, y2: float) -> float:
        return max(0.0, x2 - x1) * max(0.0, y2 - y1)

    shared = area(max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3]))
    union = area(*a) + area(*b) - shared
    return shared / union if 0 < union < math.inf else 0.0


def word_overlap(first: str, second: str) -> float:
    """F1 over words."""
    a, b = (Counter(re.findall(r"\w+", text.casefold())) for text in (first, second))
    return 2 * (a & b).total() / max(1, a.total() + b.total())


@lru_cache(maxsize=2)
def bert_score(model: str, layer: int) -> Similarity:
    """BERTScore's F1: each token's best cosine among the other text's tokens, without idf or rescaling."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    from ...common.weights.integrity import ENCODER_UNUSED, load_verified

    try:
        with torch.random.fork_rng(devices=[]):
            tokenizer = AutoTokenizer.from_pretrained(model)
            encoder = load_verified(AutoModel, model, ENCODER_UNUSED)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load similarity_model '{model}' ({first_line(error)}). Name an encoder, or leave it empty."
        ) from error
    if abs(layer) > (layers := encoder.config.num_hidden_layers):
        raise UserError(f"similarity_layer is {layer}, but '{model}' has {layers} layers. Lower it.")

    @lru_cache(maxsize=1024)
    def embed(text: str) -> torch.Tensor:
        inputs = tokenizer(text, return_tensors="pt", truncation=True, max_length=510, return_special_tokens_mask=True)
        words = inputs.pop("special_tokens_mask")[0] == 0
        with torch.no_grad():
            states = encoder(**inputs, output_hidden_states=True).hidden_states[layer][0, words]
        return torch.nn.functional.normalize(states.float(), dim=-1)

    def similarity(first: str, second: str) -> float:
        if not (first and second and (cosines := (embed(first) @ embed(second).T).clamp(0, 1)).numel()):
            return 0.0
        precision, recall = cosines.amax(0).mean().item(), cosines.amax(1).mean().item()
        return 2 * precision * recall / (precision + recall or 1)

    return similarity


def _as_text(value: Any) -> str:
    text = value.strip() if isinstance(value, str) else json.dumps(value)
    return text.lower() if text in ("True", "False") else text.encode(errors="replace").decode()


def argument_score(name: str, gold: Any, given: Any, similarity: Similarity) -> float:
    gold, given = _as_text(gold), _as_text(given)
    if gold == given or name in EXACT:
        return float(gold == given)
    if name == "bbox":
        return box_overlap(gold, given)
    if name == "expression":
        expected, actual = evaluate_expression(gold), evaluate_expression(given)
        return float(expected is not None and actual is not None and math.isclose(expected, actual, abs_tol=1e-12))
    return similarity(gold, given)


def call_scores(gold: Call, given: Call | None, similarity: Similarity = word_overlap) -> tuple[float, float]:
    """The name's score, and the mean over the gold call's arguments. A wrong name zeroes both."""
    if given is None or given.name != gold.name:
        return 0.0, 0.0
    scores = [
        argument_score(name, value, given.arguments[name], similarity) if name in given.arguments else 0.0
        for name, value in gold.arguments.items()
    ]
    return 1.0, fmean(scores or [1.0])
