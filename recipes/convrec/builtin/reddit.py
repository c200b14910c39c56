"""Reddit-v2, the paper's data, read from the folder that its archive unpacks to."""

from pathlib import Path
from typing import Any

from ....common.data.sources import Unreachable, read_rows
from ....common.data.text import Broken
from ....common.rows.row import RowError, Schema
from ..config import ConvRecSettings
from ..data import FIELDS

CATALOG = "builtin:reddit-v2"
CATALOG_FILE = "gt_catalog.csv"
PLACES = {
    "reddit-v2/train": "grpo/grpo_dataset/train",
    "reddit-v2/sft": "sft_dataset/train",
    "reddit-v2/validation": "sft_dataset/validation",
    "reddit-v2/test": "sft_dataset/test",
}
"""Where the authors' scripts read each split. These paths have not been checked against the archive itself."""


def located(place: str, settings: ConvRecSettings) -> Path:
    if not (path := Path(settings.reddit_folder) / place).exists():
        raise Unreachable(
            f"Reddit-v2 has no {path} here. Download the archive that github.com/yaochenzhu/Rank-GRPO links under "
            "'Datasets', unpack it, convert gt_catalog.pkl to gt_catalog.csv as recipes/convrec/presets/paper.yaml "
            "shows, and name the folder with --set reddit_folder=FOLDER."
        )
    return path


def rows(name: str, settings: ConvRecSettings) -> list[Any] | None:
    if name not in PLACES:
        return None
    found = read_rows(str(located(PLACES[name], settings)), Schema(FIELDS))
    return [Broken(row) if isinstance(row, RowError) else row.values for row in found]
