"""Freed memory stays in the process only while a model runs, and only while the machine can spare it."""

import platform
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from grpo_recipes.common.system import allocator

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
SIZE = 2**28


def resident():
    return psutil.Process().memory_info().rss


def test_freed_memory_is_kept_until_the_outermost_block_ends():
    with allocator.keeping_freed_memory():
        with allocator.keeping_freed_memory():
            np.ones(SIZE, dtype=np.uint8)
        kept = resident()
    assert resident() < kept - SIZE / 2


@pytest.mark.parametrize(("available", "released"), [(50, False), (20, True)])
def test_it_is_released_when_the_machine_runs_short(monkeypatch, available, released):
    with allocator.keeping_freed_memory():
        np.ones(SIZE, dtype=np.uint8)
        kept = resident()
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=available, total=100))
        allocator.release_if_short()
        assert (resident() < kept - SIZE / 2) == released
