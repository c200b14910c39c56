"""The command line under torchrun, where the second process may not write to the run, or is made to fail."""

import os
import sys

from grpo_recipes.cli import main
from grpo_recipes.recipes.expo import ExPO


def forbid_writing(event, arguments):
    if event == "open" and "/watched" in str(arguments[0]) and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        raise AssertionError(f"the second process wrote {arguments[0]}")


if os.environ["RANK"] == "1":
    sys.addaudithook(forbid_writing)
    if "failing" in sys.argv:
        ExPO.reward = lambda *_: float("nan")
main()
