"""Which of stock's runs the benchmark compares with. Nothing is timed here."""

from argparse import Namespace
from pathlib import Path

import pytest


def compare(monkeypatch, seconds_by_rows):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])  # The benchmarks are not installed.
    from benchmarks import bench

    def measure(trainer, shape, steps, train_vision, micro_batch=None, **options):
        seconds = seconds_by_rows[micro_batch] if trainer == "stock" else 10.0
        if seconds is None:
            raise bench.TrainerFailed("out of memory")
        result = dict.fromkeys(("step", "peak_gb", *bench.PHASES), seconds)
        return result | {"steps": [result, result], "prompt_tokens": 107, "flop": 1.0}

    monkeypatch.setattr(bench, "measure", measure)
    arguments = Namespace(steps=None, freeze_vision=False, stock_micro_batch=None, stock_checkpointing=False)
    return bench.compare(bench.shapes(gpu=False)["short"], 1.0, arguments)


@pytest.mark.parametrize(("seconds", "rows"), [({2: 30.0, 8: 40.0}, 2), ({2: 40.0, 8: 30.0}, 8)])
def test_stock_counts_at_its_fastest(monkeypatch, seconds, rows):
    entry = compare(monkeypatch, seconds)
    assert (entry["speedup"], entry["stock_settings"]["micro_batch"]) == (3.0, rows)
    assert entry["stock_seconds_by_rows"] == seconds


def test_more_rows_than_fit_are_left_out_with_a_notice(monkeypatch, capsys):
    assert compare(monkeypatch, {2: 40.0, 8: None})["stock_seconds_by_rows"] == {2: 40.0}
    assert "Leaving out 8 rows per pass: out of memory" in capsys.readouterr().err


def test_the_benchmark_stops_if_the_fewest_rows_fail(monkeypatch):
    with pytest.raises(SystemExit, match="out of memory"):
        compare(monkeypatch, {2: None, 8: 30.0})
