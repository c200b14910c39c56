"""Against a real vLLM engine and server: the CPU build under `make test-vllm`, or CUDA under `make test-gpu`."""

import json
import os
import threading
from contextlib import nullcontext
from pathlib import Path

import contract
import kit
import pytest
import torch
import vllm_rig
from grpo_recipes import recipes
from grpo_recipes.common.grammar import Grammar
from grpo_recipes.common.samples import user
from grpo_recipes.common.sampling.engines import choosing as engines
from grpo_recipes.common.sampling.engines import vllm_sync
from grpo_recipes.common.sampling.engines.vllm_server import ServerEngine
from grpo_recipes.common.sampling.generation import Sampler, Sampling
from grpo_recipes.common.system.errors import RunError
from grpo_recipes.common.training import checkpoints
from grpo_recipes.common.training.update import Updater

pytestmark = [pytest.mark.vllm, *([pytest.mark.gpu] if torch.cuda.is_available() else [])]
GAP = 0.05 if torch.cuda.is_available() else 1e-3  # On a GPU, vLLM's adapters exist in half precision only.
ON_VLLM = kit.sets(
    engine="vllm", dtype="float32", trl__vllm_max_model_length=2048, trl__vllm_gpu_memory_utilization=0.1
)


@pytest.fixture(scope="module", autouse=True)
def rig():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in vllm_rig.ENVIRONMENT.items():
            patch.setenv(name, value)
        vllm = pytest.importorskip("vllm")
        import plain_linear  # noqa: F401
        from grpo_recipes.common.sampling.engines import vllm_engine

        patch.setattr(vllm_engine, "LLM", lambda **given: vllm.LLM(**given, enforce_eager=True))
        yield


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    with vllm_rig.Server(models(), tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(params=["colocate", "server"])
def mode(request):
    return request.getfixturevalue("server").flags if request.param == "server" else []


@pytest.fixture
def train(models):
    small = kit.sets(problems=3, max_new_tokens=6, truncated_explanations="trim", eval__limit=3, learning_rate=0.02)
    # KL makes every sample scored, and so compared with what the engine said of it.
    return (
        "train",
        "expo",
        "--preset",
        "tiny",
        "--model",
        models(),
        "--steps",
        4,
        *small,
        *ON_VLLM,
        "--set",
        "kl_weight=0.01",
    )


def gaps(run):
    return [record["sampler_gap"] for record in kit.read_jsonl(Path(run) / "metrics.jsonl") if "sampler_gap" in record]


def assert_sampler_follows(run):
    assert len(gaps(run)) == 4  # The start, and after each of three updates.
    assert max(gaps(run)) < GAP


@pytest.mark.parametrize("lora_rank", [4, 0])
def test_the_sampler_follows_every_update_and_a_resume(cli, train, monkeypatch, mode, lora_rank):
    command = (*train, *mode, *kit.sets(lora_rank=lora_rank, trl__save_steps=1))
    cli(*command, "--out", "whole")
    assert_sampler_follows("whole")

    def dying(folder):
        if folder.name == "checkpoint-3":
            raise contract.Killed

    with monkeypatch.context() as patch, pytest.raises(contract.Killed):
        patch.setattr(checkpoints, "sync_folder", dying)
        cli(*command, "--out", "resumed")
    cli("eval", "expo", "--run", "whole")  # Leaves other weights in the engine.
    assert "after step 2" in cli(*command, "--out", "resumed", "--resume").err
    assert_sampler_follows("resumed")


def test_every_turn_of_an_episode_is_drawn_from_the_current_weights(cli, models, mode):
    game = f"{Path(__file__).parents[4]}/examples/environment.py:Guessing"
    small = kit.sets(problems=2, group_size=3, turns=3, max_new_tokens=4, eval__limit=2, kl_weight=0.01)
    given = ("--model", models(), "--env", game, "--steps", 4, "--set", "learning_rate=0.02", *small, *ON_VLLM, *mode)
    cli("train", "grpo", "--preset", "tiny", *given, "--out", "run")
    assert_sampler_follows("run")
    assert all(record["episode/turns"] > 2 for record in contract.history("run"))
    assert any(record["grad_norm"] > 0 for record in contract.history("run"))


@pytest.mark.parametrize("lora_rank", [4, 0])
def test_that_check_fails_without_weight_sync(cli, train, monkeypatch, mode, lora_rank):
    def first_only(read):
        kept = []

        def stale(*given):
            kept.append({name: weight.clone() for name, weight in dict(read(*given)).items()})
            return kept[0] if lora_rank else iter(kept[0].items())

        return stale

    name = "adapter_weights" if lora_rank else "base_weights"
    monkeypatch.setattr(vllm_sync, name, first_only(getattr(vllm_sync, name)))
    cli(*train, *mode, *kit.sets(lora_rank=lora_rank), "--out", "stale")
    assert gaps("stale")[0] < GAP
    with pytest.raises(AssertionError):
        assert_sampler_follows("stale")


@pytest.mark.parametrize(("lora_rank", "minibatches"), [(4, 1), (0, 2)])
def test_a_lagged_run_samples_during_the_update_learns_and_resumes(
    cli, models, server, monkeypatch, lora_rank, minibatches
):
    Path("r.py").write_text("def low(completion_ids, **_):\n    return [float(o[0] < 145) for o in completion_ids]\n")
    rows = kit.write_jsonl("rows.jsonl", [{"question": f"The sum {n}"} for n in range(3)])
    command = ("train", "grpo", "--model", models(), "--data", rows, "--steps", 24, "--reward", "r.py:low")
    command += (*ON_VLLM, *server.flags, *kit.sets(problems=2, group_size=16, max_new_tokens=1, eval__every=5))
    command += (*kit.sets(rollout_lag=1, lora_rank=lora_rank, minibatches=minibatches, trl__save_steps=2),)
    command += (*kit.sets(learning_rate=0.01 if lora_rank else 0.002),)
    overlapped, updating, backward, generate = [], threading.Event(), Updater.backward, ServerEngine.generate

    def update(*given):
        updating.set()
        return backward(*given)

    def drawing(*given):
        if threading.current_thread() is not threading.main_thread():
            overlapped.append(updating.wait(60))  # Were they in turn, this would never end.
            updating.clear()
        return generate(*given)

    with monkeypatch.context() as patch:
        patch.setattr(Updater, "backward", update)
        patch.setattr(ServerEngine, "generate", drawing)
        cli(*command, "--out", "whole")
    assert overlapped == [True] * (24 // minibatches - 1)
    log = contract.history("whole")
    stale = [step % minibatches + minibatches * (step >= minibatches) for step in range(24)]
    assert [record["staleness"] for record in log] == stale
    rewards = [record["reward"] for record in log if "reward" in record]
    assert sum(rewards[-4:]) / 4 > sum(rewards[:4]) / 4 + 0.1
    assert gaps("whole")[0] < GAP < gaps("whole")[minibatches]

    def dying(folder):
        if folder.name == "checkpoint-6":
            raise contract.Killed

    with monkeypatch.context() as patch, pytest.raises(contract.Killed):
        patch.setattr(checkpoints, "sync_folder", dying)
        cli(*command, "--out", "resumed")
    assert "after step 4" in cli(*command, "--out", "resumed", "--resume").err
    resumed = contract.history("resumed")
    assert [record["staleness"] for record in resumed] == stale
    if not torch.cuda.is_available():  # There, how requests are batched changes what they draw.
        assert [record["reward"] for record in resumed if "reward" in record] == rewards


def engine_for(folder, server=None, wanted=None, **settings):
    options = {"vllm_max_model_length": 2048, "vllm_gpu_memory_utilization": 0.1}
    options |= {"vllm_mode": "server", "vllm_server_base_url": server.url} if server else {}
    recipe = kit.make_recipe("expo", engine="vllm", dtype="float32", trl=options, **settings)
    policies = kit.load_policies(folder, recipe.settings, wanted)
    return engines.open_engine(policies, recipe.workload()), Updater(policies, recipe.settings)


@pytest.fixture(params=["colocate", "server"])
def place(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.getfixturevalue("server") if request.param == "server" else None


def largest_gap(updater, samples):
    updater.prescore(samples)
    return max(abs(s.values["logprobs"] - s.sampler_logprobs).max() for s in samples)


def test_roles_take_turns_as_adapters_on_a_base_that_is_sent_once(models, place, monkeypatch):
    engine, updater = engine_for(models(), place, {"planner": True, "coder": True}, lora_rank=2)
    kit.shake_adapters(engine.policies)
    sent, read = [], vllm_sync.base_weights
    monkeypatch.setattr(vllm_sync, "base_weights", lambda network: sent.append(network) or read(network))
    prompts, samples = [engine.chat.prompt([user("The sum " * 100)])], []
    for _ in range(2):
        with engine.session():
            for role in ("planner", "coder", "planner"):
                samples += Sampler(engine, engine.chat, Sampling(6)).sample(prompts, 2, role)[0]
    assert len(sent) == 1
    assert samples[0].sampler_logprobs[0] != pytest.approx(samples[2].sampler_logprobs[0], abs=1e-3)
    assert largest_gap(updater, samples) < GAP


def test_seeds_limits_stop_strings_and_finish_reasons(models, place):
    engine, updater = engine_for(models(), place, lora_rank=2)
    kit.shake_adapters(engine.policies)
    before = {name: weight.clone() for name, weight in engine.policies.first.module.state_dict().items()}
    prompts = [engine.chat.prompt([user(text)]) for text in ("The sum", "Step by step")]

    def draw(seed, **changes):
        with engine.session():
            groups = Sampler(engine, engine.chat, Sampling(12, 0.6), seed).sample(prompts, 8, **changes)
        return [sample for group in groups for sample in group]

    first = draw(0)
    assert len({tuple(sample.ids) for sample in first}) == 16
    assert [s.ids for s in draw(0)] == [s.ids for s in first] != [s.ids for s in draw(1)]
    assert all(s.truncated == (s.ids[-1] != engine.chat.end_id) for s in first)
    assert max(len(sample.ids) for sample in draw(0, max_new_tokens=3)) == 3
    stopped = [sample for sample in draw(0, stop=("e",), max_new_tokens=40) if "e" in sample.text]
    assert stopped and not any(s.truncated or "e" in engine.chat.decode(s.ids[:-1]) for s in stopped)
    assert largest_gap(updater, first) < GAP
    assert all(torch.equal(before[name], weight) for name, weight in engine.policies.first.module.state_dict().items())


def test_confined_replies_come_from_the_distribution_that_the_trainer_scores(models, place):
    engine, updater = engine_for(models(), place, lora_rank=2)
    labels, schema = ["box 1", "box 12", "the sum", "no"], {"properties": {"paid": {"type": "boolean"}}}
    grammars = [Grammar.one_of(labels), Grammar.of_schema(schema | {"type": "object", "required": ["paid"]}), None]
    with engine.session():
        prompts = [engine.chat.prompt([user("The sum")])] * 3
        chosen, objects, free = Sampler(engine, engine.chat, Sampling(20, 0.8)).sample(prompts, 8, grammars=grammars)
    assert len({sample.text for sample in chosen}) > 1 and {sample.text for sample in chosen} <= set(labels)
    assert {sample.text for sample in objects} <= {'{"paid": true}', '{"paid": false}'}
    assert largest_gap(updater, chosen + objects + free) < GAP


@pytest.mark.parametrize(("lora_rank", "level", "loads"), [(0, 2, 2), (2, 1, 1)])
def test_sleep_mode_wakes_and_sleeps_once_per_rollout(models, monkeypatch, lora_rank, level, loads):
    """The CPU build cannot release memory, so this records the calls that a GPU would act on."""
    engine, _ = engine_for(models(), lora_rank=lora_rank)
    calls, sent, read = [], [], vllm_sync.base_weights
    monkeypatch.setattr(vllm_sync, "base_weights", lambda network: sent.append(calls[-1]) or read(network))
    monkeypatch.setattr(engine.engine, "sleeps", True)
    monkeypatch.setattr(engine.engine, "asleep", True)
    monkeypatch.setattr(engine.engine.llm, "wake_up", lambda tags: calls.extend(tags))
    monkeypatch.setattr(engine.engine.llm, "sleep", lambda level: calls.append(level))
    sampler = Sampler(engine, engine.chat, Sampling(2))
    for _ in range(2):
        with engine.session():
            for _ in range(3):
                sampler.sample([engine.chat.prompt([user("a")])])
    assert calls == ["weights", "kv_cache", level] * 2
    assert sent == ["weights"] * loads


def test_a_comparison_starts_one_engine_that_suits_every_variant(cli, models, monkeypatch):
    from grpo_recipes.common.sampling.engines import vllm_engine

    monkeypatch.setattr(vllm_engine, "_running", [])
    flags = kit.sets(engine="vllm", dtype="float32", lora_rank=2, trl__vllm_gpu_memory_utilization=0.1)
    flags += kit.sets(warm_start__steps=0, problems=2, group_size=2, max_new_tokens=4, eval__limit=2)
    short, long = (kit.make_recipe("brrm", variant=name).generated_tokens() for name in ("one-turn", "brrm"))
    assert short < long
    runs = ("--preset", "tiny", "--model", models(), "--seeds", 1, "--steps", 1, "--variants", "one-turn,brrm")
    cli("compare", "brrm", *runs, *flags)
    assert len(vllm_engine._running) == 1
    assert not {"LOCAL_RANK", "WORLD_SIZE"} & set(os.environ)


def test_a_second_sleeping_engine_is_not_started(models, monkeypatch):
    from grpo_recipes.common.sampling.engines.vllm_engine import EngineTaken

    monkeypatch.setattr(engine_for(models())[0].engine, "sleeps", True)
    recipe = kit.make_recipe("expo", engine="vllm", trl={"vllm_enable_sleep_mode": True})
    with pytest.raises(EngineTaken, match="process of its own"):
        engines.open_engine(kit.load_policies(models("qwen3")), recipe.workload())


@pytest.mark.parametrize("served", [False, True])
def test_images_reach_the_engine_unexpanded(models, tmp_path, served):
    folder = models("idefics3")
    with vllm_rig.Server(folder, tmp_path) if served else nullcontext() as server:
        engine, updater = engine_for(folder, server, lora_rank=2, sync_folder=str(tmp_path))
        kit.shake_adapters(engine.policies)
        prompts = [engine.chat.prompt([user(*map(kit.noise, seeds), "?")]) for seeds in ([0], [1, 2], [])]
        with engine.session():
            samples = [s for (s,) in Sampler(engine, engine.chat, Sampling(6)).sample(prompts)]
    # Placeholders are barred from sampling, which moves this small vocabulary's probabilities a little.
    assert largest_gap(updater, samples) < max(GAP, 0.01)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the rig shards on CPUs")
def test_two_sharded_processes_sample_from_their_weights(train, models, mode, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = (*train, *(mode or ["--model", models("qwen3")]))  # Untied, so their own engines need no patch.
    runs = (*command, *kit.sets(lora_rank=4), "--out", "adapter", "--and", *command, "--out", "whole")
    done = contract.launch(vllm_rig.SHARDED_CLI, *runs, timeout=1200)
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stderr.count("Sharded in") == 4
    assert_sampler_follows("adapter")
    assert_sampler_follows("whole")
    assert not list(tmp_path.glob(".vllm-sync-*"))


def test_a_server_that_holds_other_weights_is_noticed(models, server, tmp_path):
    first, second = (engine_for(models(), server, sync_folder=str(tmp_path))[0] for _ in range(2))
    with first.session(), second.session(), pytest.raises(RunError, match="something else is using it"):
        Sampler(first, first.chat, Sampling(2)).sample([first.chat.prompt([user("a")])])


def test_a_server_that_is_unfit_is_refused_with_the_command(cli, train, server):
    refusal = cli(*train, *server.flags, *kit.sets(lora_rank=32), "--dry-run", code=2).err
    assert "up to rank 8" in refusal and "--max-lora-rank 32" in " ".join(refusal.split())


def test_a_run_stops_when_its_server_goes_away_and_resumes_on_another(cli, train, models, server, monkeypatch):
    command = (*train, *kit.sets(lora_rank=4, trl__save_steps=1), "--out", "run")
    with vllm_rig.Server(models(), Path.cwd()) as doomed, monkeypatch.context() as patch:
        patch.setattr(checkpoints, "sync_folder", lambda folder: folder.name == "checkpoint-2" and doomed.stop())
        message = " ".join(cli(*command, *doomed.flags, code=1).err.split())
    assert "went away" in message and "--resume" in message and "Traceback" not in message
    assert "after step 2" in cli(*command, *server.flags, "--resume").err
    assert_sampler_follows("run")


@pytest.mark.parametrize(
    ("method", "variant"), [*((name, name) for name in recipes.names()), ("atgrpo", "adapters"), ("atgrpo", "models")]
)
def test_every_recipe_runs_on_the_engine(cli, models, method, variant):
    config, model = kit.small_config(method)
    model = model.replace("llava", "idefics3")  # vLLM's LLaVA needs torchvision, which the CPU rig lacks.
    cli(
        "train",
        method,
        "--config",
        config,
        "--variant",
        variant,
        "--model",
        models(model),
        "--out",
        "run",
        *ON_VLLM,
        "--set",
        "kl_weight=0.01",
    )
    assert json.loads(Path("run/run.json").read_text())["status"] == "finished"
    assert max(gaps("run")) < (GAP if model == "llama" else max(GAP, 0.01))
