"""What an agent returns: text is its final answer, and a number is its reward or its answer."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

from ..system.errors import UserError, log
from .episode import Episode

Returns = Literal["auto", "reward", "answer"]
_NUMBER = re.compile(r"-?\d[\d,]*\.?\d*")


class WatchedRow(dict[str, Any]):
    """The agent's row. It records whether the answer was read, which an agent that computes a reward must do."""

    answer_read = False

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        self.answer_read |= "answer" in self and str(value) == str(super().__getitem__("answer"))
        return value

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def number_in(text: str | None) -> float | None:
    """The value of a text that is one number."""
    with suppress(ValueError):
        return float((text or "").strip(" $%").replace(",", ""))
    return None


def _is_stated(number: float, episode: Episode) -> bool:
    """Whether the number appears in the model's last reply."""
    return any(number in (value := number_in(text), -(value or 0)) for text in _NUMBER.findall(episode.answer))


class NumberReader:
    """Decides, once per agent, whether the numbers that it returns are rewards or answers."""

    def __init__(self, returns: Returns) -> None:
        self.returns = returns
        self.gave_text = False
        self.small_answers = False
        """Every row's answer is a number from -1 to 1, as rewards are."""

    def are_answers(self, played: Sequence[tuple[Episode, str | None]], predicting: bool) -> bool:
        """`played` pairs each episode with its row's gold answer, which is hidden when `predicting`."""
        self.gave_text |= any(isinstance(episode.returned, str) for episode, _ in played)
        if self.returns == "auto":
            self.returns = self._guess(played, predicting)
            if self.returns == "answer":
                log.info("The agent's numbers are taken as its answers. If they are rewards, set agent_returns=reward.")
        return self.returns == "answer"

    def _guess(self, played: Sequence[tuple[Episode, str | None]], predicting: bool) -> Returns:
        """A number can be an answer only if it is implausible as a reward and the row's gold answer is numeric."""
        numbers = [
            (episode.returned, gold, episode)
            for episode, answer in played
            if isinstance(episode.returned, float) and ((gold := number_in(answer)) is not None or predicting)
            if abs(episode.returned) > 1 or self.small_answers
        ]
        if not numbers:
            return "auto"
        large = [(number, gold, episode) for number, gold, episode in numbers if abs(number) > 1]
        plausible = sum(number == gold or _is_stated(number, episode) for number, gold, episode in large)
        if 2 * plausible > len(large) or len({gold for number, gold, _ in large if number == gold}) > 1:
            return "answer"
        if predicting:
            return "auto"
        if self.gave_text or any(episode.read_answer for episode, _ in played):
            return "reward"
        raise UserError(
            f"The agent returned {numbers[0][0]:g} for a row whose answer is {numbers[0][1]:g}, and it is not clear "
            "whether that is its answer or its reward. Say which, with --set agent_returns=answer or "
            "--set agent_returns=reward."
        )
