"""Groups as JSON: what the optimiser saw, in one format for every recipe."""

import re
from typing import Any

import numpy as np

from ..data.images import data_uri
from ..samples import Group, Picture, Prompt, Sample
from ..text.chat import Chat

THUMBNAIL = 192


def transcript(groups: list[Group], chat: Chat, problems: int) -> list[dict[str, Any]]:
    """All groups of the first few problems, starting with those that give a learning signal."""
    chosen = list(dict.fromkeys(group.problem for group in sorted(groups, key=lambda g: g.tied)))[:problems]
    return [_group(group, chat) for problem in chosen for group in groups if group.problem == problem]


def _group(group: Group, chat: Chat) -> dict[str, Any]:
    used = (prompt for sample in group.samples for prompt in (sample.prompt, sample.sampled_under) if prompt)
    contexts = list(dict.fromkeys(used))
    return {
        "problem": group.problem,
        "name": group.name,
        "parent": group.parent,
        "tied": group.tied,
        "info": group.info,
        "contexts": [
            {
                # An image's run of placeholders is written once.
                "text": re.sub(r"(<[^<>\s]+>)\1{3,}", r"\1…", chat.decode(prompt.ids, control=True)),
                "images": [_thumbnail(picture) for picture in prompt.pictures],
            }
            for prompt in contexts
        ],
        "samples": [_sample(sample, contexts, chat) for sample in group.samples],
    }


def _sample(sample: Sample, contexts: list[Prompt], chat: Chat) -> dict[str, Any]:
    return {
        "label": sample.label,
        "policy": sample.policy,
        "context": contexts.index(sample.prompt),
        "sampled_under": contexts.index(sample.sampled_under) if sample.sampled_under else None,
        "reward": sample.reward,
        "compared": sample.compared,
        "truncated": sample.truncated,
        "info": sample.info,
        "text": sample.text,
        "tokens": _pieces(sample.ids, chat),
        "generated": [int(flag) for flag in sample.mask],
        "advantages": _rounded(sample.advantages),
        "segments": None if sample.segments is None else sample.segments.tolist(),
        "values": {name: _rounded(values) for name, values in sample.values.items()},
    }


def _pieces(ids: list[int], chat: Chat) -> list[str]:
    """Each token's text. A character that spans several tokens goes to the last of them."""
    pieces, start = [], 0
    for end, token in enumerate(ids, 1):
        text = chat.piece(token) if start == end - 1 else chat.decode(ids[start:end], control=True)
        partial = text.endswith("\ufffd") and end - start < 4 and end < len(ids)
        pieces.append("" if partial else text)
        start = start if partial else end
    return pieces


def _rounded(values: np.ndarray | None) -> list[float] | None:
    return None if values is None else values.astype(float).round(4).tolist()


def _thumbnail(picture: Picture) -> str:
    image = picture.load().copy()
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    return data_uri(image, "PNG" if max(image.size) < THUMBNAIL // 2 else "JPEG")
