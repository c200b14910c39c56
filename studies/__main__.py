"""Run studies, write their result files, and write docs/results.md from all result files. Repeating it resumes."""

import argparse
from pathlib import Path

from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.system.files import write_json

from . import checks, page, study


def main(argv: list[str] | None = None) -> None:
    known = ["checks", *page.STUDIES]
    parser = argparse.ArgumentParser(prog="python -m studies", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}")
    parser.add_argument("--data", type=Path, help="a folder with banking77/, mawps/, svamp/ and asdiv/")
    parser.add_argument("--out", type=Path, default=Path("runs/studies"))
    given = parser.parse_args(argv)
    if unknown := [name for name in given.names if name not in known]:
        parser.error(f"There is no study '{unknown[0]}'. Name any of {', '.join(known)}.")
    try:
        for name in given.names:
            chosen, out = page.STUDIES.get(name), given.out / name
            result = study.run(chosen, chosen.rows(given.data), out) if chosen else checks.run(given.data, out)
            write_json(page.RESULTS / f"{name}.json", result)
    except (UserError, OSError) as error:
        raise SystemExit(str(error)) from error
    finally:
        page.write()
    print(f"Wrote {page.PAGE}.")


if __name__ == "__main__":
    main()
