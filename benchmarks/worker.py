"""Runs one job of `bench.py` in a process of its own. Each result is printed as soon as it is known."""

import importlib
import json
import sys
import tempfile

MARK = "RESULT "


if __name__ == "__main__":
    module, _, function = sys.argv[1].partition(".")
    job = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    with tempfile.TemporaryDirectory() as folder:
        for result in job(folder, **json.loads(sys.argv[2])):
            print(f"\n{MARK}{json.dumps(result)}", flush=True)
