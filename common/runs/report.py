from pathlib import Path


def write_report(paths: list[Path], out: Path) -> None:
    out.write_text("")
