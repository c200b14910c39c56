"""`--with trimpi`: PolicyRollout on any method, with a Markdown file as the policy."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from ...common.samples import Conversation
from ...common.system.errors import UserError
from ...common.task import P, Purpose
from .config import PolicySettings
from .prompts import read_markdown
from .rollout import PolicyRollout
from .trees import Parts


class FilePolicyRollout(PolicyRollout[P]):
    part_settings = PolicySettings

    @cached_property
    def _policy(self) -> Parts:
        if not self.settings.policy:
            raise UserError("--with trimpi needs the long instruction. Name its Markdown file with --set policy=FILE.")
        return read_markdown(self.settings.policy)[0]

    def guided_prompt(self, problem: P) -> Conversation:
        return self._with_policy(self.task.conversation(problem))

    def _with_policy(self, conversation: Conversation) -> Conversation:
        """The policy opens the user's first message, where all problems share it."""
        place = next((i for i, message in enumerate(conversation) if message.role == "user"), 0)
        first = replace(conversation[place], parts=(*self._policy, "\n\n", *conversation[place].parts))
        return [*conversation[:place], first, *conversation[place + 1 :]]

    def side_files(self) -> list[Path]:
        file = self.settings.policy
        images = [image for image in read_markdown(file)[1] if not image.startswith("data:")] if file else []
        return list(map(Path, filter(None, [file, *images])))

    def check(self, purpose: Purpose) -> None:
        if purpose == "train" and self._policy:
            self.task.check_other_prompts("--with trimpi")

    def contexts(self, problem: P, purpose: Purpose) -> list[Conversation]:
        return list(map(self._with_policy, self.task.contexts(problem, purpose))) if purpose == "train" else []
