"""An MCP server as `--tools` names it: `mcp:[NAME=VALUE ...] COMMAND` or `mcp:URL [HEADER=VALUE ...]`."""

import os
import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from ..system.errors import UserError

MCP = "mcp:"
_ASSIGNMENT = re.compile(r"[A-Za-z_][\w-]*=.*", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")
_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")


@dataclass(frozen=True)
class McpSpec:
    url: str = ""
    command: tuple[str, ...] = ()
    assignments: tuple[str, ...] = ()
    """A command's environment variables, or a URL's headers. `$NAME` stays unexpanded, so that no secret is stored."""

    @classmethod
    def parse(cls, spec: str) -> "McpSpec":
        usage = f"--tools {spec}: write it as 'mcp:COMMAND ARGUMENTS' or mcp:http://HOST:PORT/PATH"
        try:
            words = shlex.split(spec.removeprefix(MCP))
        except ValueError as error:
            raise UserError(f"{usage} ({error}).") from error
        start = next((index for index, word in enumerate(words) if not _ASSIGNMENT.fullmatch(word)), None)
        if start is None:
            raise UserError(f"{usage}.")
        if "://" not in words[start]:
            return cls(command=tuple(words[start:]), assignments=tuple(words[:start]))
        url = words.pop(start)
        if not (re.match(r"https?://[^/]", url) and all(map(_ASSIGNMENT.fullmatch, words))):
            raise UserError(f"{usage}.")
        if re.match(r"https?://[^/]*@", url):
            raise UserError(
                "--tools mcp:URL holds a password, which would be saved with the run. "
                """Send it as a header: 'mcp:URL Authorization="Bearer $MY_TOKEN"'."""
            )
        return cls(url, assignments=tuple(words))

    def __str__(self) -> str:
        return MCP + shlex.join([self.url, *self.assignments] if self.url else [*self.assignments, *self.command])

    def anchored(self) -> "McpSpec":
        """With absolute paths, so that a run can be used from any folder. A link stays, as a venv's `python` must."""

        def anchor(index: int, word: str) -> str:
            path = os.path.expanduser(word)  # noqa: PTH111
            is_path = "/" in word if index == 0 else word.startswith((".", "~")) or word.endswith(_SCRIPT_SUFFIXES)
            return os.path.abspath(path) if is_path and os.path.exists(path) else word  # noqa: PTH100, PTH110

        return replace(self, command=tuple(anchor(index, word) for index, word in enumerate(self.command)))

    def scripts(self) -> list[Path]:
        """The source files that the command names."""
        return [Path(word) for word in self.command if word.endswith(_SCRIPT_SUFFIXES) and os.path.isfile(word)]  # noqa: PTH113

    def without_folders(self) -> "McpSpec":
        """The same server wherever its scripts lie."""
        words = (Path(word).name if word.endswith(_SCRIPT_SUFFIXES) else word for word in self.command)
        return replace(self, command=tuple(words))

    def values(self) -> dict[str, str]:
        """The assignments, with each `$NAME` read from the environment."""

        def expand(match: re.Match[str]) -> str:
            if (name := match[1] or match[2]) not in os.environ:
                raise UserError(f"--tools {self} reads the environment variable {name}, which is not set. Set it.")
            return os.environ[name]

        return {name: _VARIABLE.sub(expand, value) for name, value in (word.split("=", 1) for word in self.assignments)}
