"""Run studies, write their result files, and write docs/results.md from all result files. Repeating it resumes."""

import argparse
from pathlib import Path

from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.system.files import write_json

from . import checks, demos, page, study


def _run(name: str, data: Path | None, out: Path) -> study.Json:
    if chosen := page.STUDIES.get(name):
        return study.run(chosen, chosen.rows(data), out)
    return checks.run(data, out) if name == "checks" else demos.run(out)


def main(argv: list[str] | None = None) -> None:
    known = ["checks", *page.STUDIES, "demos"]
    parser = argparse.ArgumentParser(prog="python -m studies", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}")
    parser.add_argument("--data", type=Path, help="a folder with banking77/, mawps/, svamp/ and asdiv/")
    parser.add_argument("--out", type=Path, default=Path("runs/studies"))
    given = parser.parse_args(argv)
    if unknown := [name for name in given.names if name not in known]:
        parser.error(f"There is no study '{unknown[0]}'. Name any of {', '.join(known)}.")
    try:
        for name in given.names:
            write_json(page.RESULTS / f"{name}.json", _run(name, given.data, given.out / name))
    except KeyboardInterrupt:
        raise SystemExit("Interrupted. Repeat the command to go on.") from None
    except (UserError, OSError) as error:
        raise SystemExit(str(error)) from error
    finally:
        page.write()
    print(f"Wrote {page.PAGE}.")


if __name__ == "__main__":
    main()
