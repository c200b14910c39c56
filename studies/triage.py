"""An environment: a dispatcher sends a message to a desk, whose specialist names its intent."""

from typing import ClassVar

from grpo_recipes.common.samples import Conversation, Message
from grpo_recipes.recipes.atgrpo.envs import Environment, Reward, Task

DESKS = {
    "cards": ["card arrival", "pin blocked", "card swallowed"],
    "money": ["exchange rate", "cancel transfer", "request refund"],
    "account": ["age limit", "terminate account", "edit personal details", "country support"],
}
INTENTS = [intent for intents in DESKS.values() for intent in intents]
State = dict[str, str]


def instruction(options: list[str]) -> str:
    return f"Reply with the best label for the message: {', '.join(options)}."


class Triage(Environment):
    roles = ("dispatcher", "specialist")
    fields: ClassVar[dict[str, tuple[str, ...]]] = {"question": (), "answer": ()}
    secret = ("answer",)

    def start(self, task: Task) -> State:
        return dict(task)

    def _options(self, state: State) -> list[str]:
        """For whoever is next. A specialist that works alone has every intent, and an unknown desk has none."""
        if not self.settings.team:
            return INTENTS
        return DESKS.get(state["dispatcher"], []) if "dispatcher" in state else list(DESKS)

    def opening(self, state: State) -> Conversation:
        return [Message("system", (instruction(self._options(state)),))]

    def prompt(self, state: State, role: str) -> str | None:
        return state["question"] if self._options(state) else None

    def act(self, state: State, role: str, reply: str) -> bool:
        options, state[role] = self._options(state), reply.strip(" .\n").casefold()
        return state[role] in options

    def done(self, state: State) -> bool:
        return True

    def result(self, state: State) -> str | None:
        return state["specialist"] if state.get("specialist") in self._options(state) else None

    def success(self, result: str | None, task: Task) -> bool:
        return result == task["answer"]

    def reward(self, state: State, role: str, task: Task) -> Reward:
        right_desk = role == "dispatcher" and task["answer"] in self._options(state)
        return Reward(float(self.success(self.result(state), task)), float(right_desk))
