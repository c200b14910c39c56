"""The policy P of each query, and the two contexts: (I, Q) and (P, I, Q)."""

import re
from functools import cache, partial
from pathlib import Path
from urllib.parse import unquote

from ...common.data.images import locate, picture
from ...common.data.text import read_text
from ...common.grading.options import lettered
from ...common.samples import Conversation, Picture, user
from ...common.settings.fields import fill
from ...common.system.errors import UserError
from .builtin import gta, scenes, trays, trees
from .builtin.trees import Parts
from .calls import parse_call
from .config import TrimpiSettings
from .data import Query
from .scoring import Scorer

_IMAGE = re.compile(
    r"```.*?```|`[^`\n]*`"  # Matched so that image syntax inside code is skipped.
    r"|!\[[^\]\n]*\]\(\s*(?:<(?P<angled>[^>\n]+)>|(?P<inline>(?:[^()\n]|\([^()\n]*\))+?))(?:\s+\"[^\"\n]*\")?\s*\)"
    r"|!\[[^\]\n]*\]\[(?P<label>[^\]\n]+)\]"
    r"|<img\b[^>]*?\bsrc=[\"'](?P<tag>[^\"']+)[\"'][^>]*>",
    re.DOTALL,
)


def read_markdown(file: str) -> tuple[Parts, list[str]]:
    """A policy's text with its images in place, and the references of those images."""
    if file == trays.POLICY:
        return (trays.rulebook(trays.TRAYS),), []
    path = Path(file)
    if not path.is_file():
        raise UserError(f"The policy {file} is not a file. Name a Markdown file.")
    text = read_text(path).strip()
    if not text:
        raise UserError(f"The policy {file} is empty. Write its rules in it.")
    labels = {label.casefold(): name for label, name in re.findall(r"(?m)^ {0,3}\[([^\]]+)\]:\s*<?([^\s>]+)", text)}
    parts: list[str | Picture] = []
    references, start = [], 0
    for match in _IMAGE.finditer(text):
        if not match.lastgroup:
            continue
        name: str = match[match.lastgroup]
        if match["label"]:
            name = labels.get(name.casefold(), name)
        try:
            references.append(locate(unquote(name), path.parent))
        except (ValueError, OSError) as error:
            line = text.count("\n", 0, match.start()) + 1
            raise UserError(f"{file}, line {line}: {error}") from error
        parts += [text[start : match.start()], picture(references[-1])]
        start = match.end()
    return tuple(part for part in (*parts, text[start:]) if part), references


def policy_files(*names: str) -> list[Path]:
    """The Markdown files, then the image files that they show."""
    files = [name for name in names if name not in ("", trays.POLICY)]
    images = [image for file in files for image in read_markdown(file)[1] if not image.startswith("data:")]
    return list(map(Path, files + images))


class Prompts:
    """Builds a run's prompts, and holds its scorer. `changed=True` selects the override test's altered policy."""

    def __init__(self, settings: TrimpiSettings) -> None:
        self.settings, self.scorer = settings, Scorer(settings)
        self._cached_policy = cache(self._write_policy)

    def policy(self, query: Query, changed: bool = False) -> Parts:
        """P, the policy. Empty for multiple-choice rows, and for custom rows when no policy file is named."""
        return self._cached_policy(query.kind, query.policy, changed)

    def _write_policy(self, kind: str, tree_name: str | None, changed: bool) -> Parts:
        settings, clevr = self.settings, self.settings.clevr
        if tree_name:
            tree = trees.named_tree(tree_name, clevr, changed)
            return trees.render(tree_name, tree, clevr.style, partial(scenes.crop, settings=clevr))
        if kind == "gta":
            return (gta.render(changed),)
        file = settings.checks.override_policy if changed else settings.policy
        return read_markdown(file)[0] if file and kind == "custom" else ()

    def changed_answer(self, query: Query) -> str | None:
        if query.policy:
            return trees.follow(trees.named_tree(query.policy, self.settings.clevr, changed=True), query.objects)[1]
        if query.profile and (call := parse_call(query.answer or "")):
            return call._replace(name=gta.versioned(call.name, query.profile, changed=True)).text()
        return query.override_answer

    def pictures(self, query: Query) -> list[Picture]:
        """I, the query's images."""
        if query.objects and not query.images:
            return [scenes.scene_picture(query.objects, self.settings.clevr.side)]
        return [picture(reference) for reference in query.images]

    def text(self, query: Query) -> str:
        """Q, the query as the model reads it."""
        settings, text = self.settings, query.query
        if query.profile:
            text = f"User: {gta.describe(query.profile)}\n{text}\nWhat is the next tool call?"
        elif query.choices:
            text = f"{text}\n{lettered(query.choices)}\nAnswer with the letter of one choice."
        return fill(settings.prompt if settings.reasoning else settings.direct_prompt, query=text)

    def context(self, query: Query, policy: Parts = (), blank: bool = False) -> Conversation:
        """(I, Q), after `policy` if one is given."""
        pictures = self.pictures(query)
        if blank:  # An empty scene.
            pictures = [scenes.scene_picture([], self.settings.clevr.side)] * len(pictures)
        gap = ("\n\n",) if policy and not (query.policy and self.settings.clevr.style == "terse") else ()
        return [user(*policy, *gap, *pictures, self.text(query))]

    def with_policy(self, query: Query, changed: bool = False) -> Conversation:
        """(P, I, Q)."""
        return self.context(query, self.policy(query, changed))
