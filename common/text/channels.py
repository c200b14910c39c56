"""Models that keep their reasoning in a channel of control tokens, read and written as `<think>` … `</think>`."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Channels:
    marker: str
    """Found in the chat templates of this kind."""
    pattern: re.Pattern
    """One message in a channel. It may be cut off anywhere."""
    thinking: str
    answer: str
    field: str
    """The key of a message under which the chat template takes its thinking."""
    call: str = ""
    """The text around a tool's name as the published model writes it, where that is not as its template does."""

    def read(self, text: str) -> str:
        """Generated text, decoded with its control tokens."""

        def plain(match: re.Match) -> str:
            if match["name"] == "final":
                return match["text"]
            return f"<think>{match['text']}{'</think>' if match['end'] else ''}"

        return self.pattern.sub(plain, text)

    def write(self, text: str) -> str:
        """The reply as the model would generate it."""
        thought, closed, rest = text.partition("</think>")
        if not closed or not thought.lstrip().startswith("<think>"):
            return self.answer + text
        return self.thinking.replace("{}", thought.lstrip().removeprefix("<think>")) + self.answer + rest.lstrip()


HARMONY = Channels(
    "<|channel|>final<|message|>",
    re.compile(
        r"<\|channel\|>(?P<name>\w*).*?(<\|message\|>|\Z)(?P<text>.*?)((?P<end><\|end\|>)(<\|start\|>[^<]*)?|\Z)",
        re.DOTALL,
    ),
    "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
    "<|channel|>final<|message|>",
    "thinking",
    "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>",
)
GEMMA = Channels(
    "<channel|>",
    re.compile(r"<\|channel>(?P<name>\w*)\n?(?P<text>.*?)((?P<end><channel\|>)|\Z)", re.DOTALL),
    "<|channel>thought\n{}<channel|>",
    "",
    "reasoning_content",
)


def channels_of(template: object) -> Channels | None:
    return next((kind for kind in (HARMONY, GEMMA) if kind.marker in str(template)), None)
