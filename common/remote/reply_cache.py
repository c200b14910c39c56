"""The on-disk cache of paid replies, for teachers, judges and models that are evaluated through an endpoint."""

import json
import shutil
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from ..samples import ToolCall
from ..system.files import write_text
from .wire import ChatReply


class ReplyCache:
    """One JSON file per reply, named by a hash of its request. Failed requests are never cached."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, key: str) -> ChatReply | None:
        """Also reads the teacher caches of earlier releases, which stored only the text, in subfolders."""
        for folder in (self.folder, self.folder / key[:2]):
            with suppress(FileNotFoundError, ValueError):  # A power cut can leave a file empty.
                stored = json.loads((folder / f"{key}.json").read_text(encoding="utf-8"))
                if isinstance(stored, str):
                    return ChatReply(stored)
                if "cut_off" in stored:
                    return ChatReply(stored["cut_off"], truncated=True)
                calls = tuple(ToolCall(**call) for call in stored["calls"])
                return ChatReply(**stored | {"calls": calls, "ignored": tuple(stored.get("ignored", ()))})
        return None

    def add(self, key: str, reply: ChatReply) -> None:
        if not reply.failure:
            write_text(self.folder / f"{key}.json", json.dumps(asdict(reply)))

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
