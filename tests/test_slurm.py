"""The Slurm script, with stand-ins for `srun` and `scontrol`."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "configs" / "slurm.sbatch"
pytestmark = pytest.mark.skipif(not shutil.which("pkill"), reason="needs pkill")

SRUN = """
import os, signal, subprocess, sys
command = sys.argv[sys.argv.index("bash"):]
step = subprocess.Popen(command, env=os.environ | {"SLURM_NODEID": "1"}, start_new_session=True)
signal.signal(signal.SIGUSR1, lambda number, _: os.killpg(step.pid, number))  # Every process of the step gets it.
sys.exit(step.wait())
"""
SCONTROL = """
import sys
print("127.0.0.1\\n127.0.0.1") if sys.argv[1] == "show" else open("scontrol.txt", "w").write(" ".join(sys.argv[1:]))
"""
LAUNCHER = """
import json, subprocess, sys
json.dump(sys.argv[1:], open("arguments.json", "w"))
sys.exit(subprocess.call([sys.executable, "worker.py"]))
"""
SAVES_SLOWLY = """
import pathlib, signal, sys, time
heard = []
signal.signal(signal.SIGTERM, lambda *_: heard.append(1))
pathlib.Path("started").touch()
deadline = time.monotonic() + 60
while not heard and time.monotonic() < deadline:
    time.sleep(0.02)
time.sleep(0.5)
pathlib.Path("checkpoint").write_text(str(len(heard)))
sys.exit(143)
"""


def submit(folder, worker, *arguments, launcher=LAUNCHER):
    for path, code in {"bin/srun": SRUN, "bin/scontrol": SCONTROL, ".venv/bin/accelerate": launcher}.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(f"#!{sys.executable}{code}")
        (folder / path).chmod(0o755)
    (folder / "worker.py").write_text(worker)
    slurm = {"JOB_NODELIST": "n[1-2]", "NNODES": "2", "GPUS_PER_NODE": "h100:4", "JOB_ID": "77", "CPUS_PER_TASK": "32"}
    env = {f"SLURM_{name}": value for name, value in slurm.items()} | {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}
    return subprocess.Popen(["bash", SCRIPT, *arguments], cwd=folder, env=os.environ | env)


@pytest.mark.parametrize("status", [0, 2])
def test_arguments_reach_train_as_typed_and_its_status_is_the_job_s(tmp_path, status):
    typed = ["--set", "prompt=Say $HOME, it's {question}; *", "--out", "my runs/a"]
    assert submit(tmp_path, f"raise SystemExit({status})", "expo", *typed).wait(60) == status
    arguments = json.loads((tmp_path / "arguments.json").read_text())
    assert arguments[-4:] == typed
    assert [arguments[arguments.index(flag) + 1] for flag in ("--machine_rank", "--num_processes")] == ["1", "8"]
    assert not (tmp_path / "scontrol.txt").exists()


TORCH_LAUNCHER = """
from torch.distributed.run import main
main(["--nproc-per-node=1", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", "--master-port=0", "worker.py"])
"""


@pytest.mark.parametrize(
    "launcher", [LAUNCHER, pytest.param(TORCH_LAUNCHER, marks=pytest.mark.slow)], ids=["own", "torch"]
)
def test_the_warning_reaches_a_worker_once_and_the_job_requeues_after_its_checkpoint(tmp_path, launcher):
    job, deadline = submit(tmp_path, SAVES_SLOWLY, "expo", launcher=launcher), time.monotonic() + 180
    while not (tmp_path / "started").exists():
        assert job.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(90) != 0
    assert (tmp_path / "checkpoint").read_text() == "1"
    assert (tmp_path / "scontrol.txt").read_text() == "requeue 77"


def test_the_job_asks_for_cpus_memory_and_a_warning():
    lines = SCRIPT.read_text().partition("\nset ")[0].splitlines()  # sbatch reads no directive after a command.
    asked = {line.split()[1].partition("=")[0] for line in lines if line.startswith("#SBATCH")}
    assert {"--cpus-per-task", "--mem", "--signal", "--requeue"} <= asked
