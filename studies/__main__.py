"""Run a study, write its result file, and bring docs/results.md up to date. Repeating the command resumes it."""

import argparse
from pathlib import Path
from statistics import fmean

from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.system.files import write_json

from . import page
from .study import Work


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m studies", description=__doc__)
    parser.add_argument("method", choices=page.STUDIES)
    parser.add_argument("--data", help="a folder with the public files, which are otherwise fetched")
    parser.add_argument("--out", type=Path, default=Path("runs/studies"))
    parser.add_argument("--seeds", type=int, choices=range(2, 100), metavar="N", default=3)
    parser.add_argument("--tune", nargs="+", metavar="ARM", help="only choose these arms' rates; no test row is scored")
    given = parser.parse_args(argv)
    study = page.STUDIES[given.method]
    if unknown := set(given.tune or ()) - set(study.arms):
        parser.error(f"--tune {unknown.pop()}: the arms are {', '.join(study.arms)}")
    try:
        work = Work(study, given.data, given.out)
        if given.tune:
            print(f"{study.plain_name}: {fmean(study.plain(work.rows, work.rows.validation)):.1%}")
            print(f"At the start: {fmean(work.scores(work.start, 'validation')):.1%}", flush=True)
            for arm in given.tune:
                work.tune(arm)
            return
        write_json(page.RESULTS / f"{study.method}.json", work.result(given.seeds))
    except (UserError, FileNotFoundError) as error:
        raise SystemExit(str(error)) from error
    page.write()
    print(page.studies())


if __name__ == "__main__":
    main()
