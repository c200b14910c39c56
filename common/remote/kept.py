"""Paid replies, kept from their arrival until the command that asked for them has finished."""

import json
import shutil
import time
from dataclasses import asdict
from pathlib import Path

from ..samples import ToolCall
from ..system.errors import log
from ..system.files import cache_folder, digest, write_text
from .wire import ChatReply

DAY = 24 * 3600


class KeptReplies:
    """A reply is found by its whole request, so none depends on the rows' order, the checker or a reward."""

    def __init__(self, model: str, base_url: str, out: Path | None) -> None:
        self.folder = cache_folder() / "replies" / digest(model, base_url, out and str(out.resolve()))[:32]
        if not out and self.folder.exists() and time.time() - self.folder.stat().st_mtime > DAY:
            self.discard()  # Nothing says that this is the same job, or that the name stands for the same model.
        if count := len(list(self.folder.glob("*.json"))):
            log.info(f"Continuing with {count:,} paid replies. If the server's model has changed, delete {self.folder}")

    def get(self, key: str) -> ChatReply | None:
        try:
            stored = json.loads((self.folder / f"{key}.json").read_text(encoding="utf-8"))
        except (FileNotFoundError, ValueError):  # A power cut can leave a file empty.
            return None
        calls = tuple(ToolCall(**call) for call in stored["calls"])
        return ChatReply(**stored | {"calls": calls, "ignored": tuple(stored.get("ignored", ()))})

    def add(self, key: str, reply: ChatReply) -> None:
        if not reply.failure:
            write_text(self.folder / f"{key}.json", json.dumps(asdict(reply)))

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
