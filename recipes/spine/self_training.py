"""The paper's two self-training baselines: sample once from the starting model, choose responses, and fine-tune."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...common.data.questions import Question
from ...common.runs.folder import RunFolder
from ...common.runs.weights import kept_start
from ...common.samples import Conversation, Sample, assistant
from ...common.stages import Preparation, Stage, Supervised
from ...common.system.errors import log
from ...common.system.files import read_jsonl, write_jsonl
from ...common.system.seeds import derive
from .voting import Ballots, ballots_of, majority

CHOSEN = "self-labels/responses.jsonl"
CHUNK = 256


def agreeing(ballots: Ballots) -> list[int]:
    """LMSI: every response that gives the majority's answer."""
    winner, _ = majority(ballots)
    return [i for i, ballot in enumerate(ballots) if ballot is not None and ballot == winner]


def most_typical(texts: Sequence[str]) -> list[int]:
    """SEALONG: argmax_i Σ_j cos(y_i, y_j), the response of least Bayes risk. Our vectors count words."""
    counts = [Counter(re.findall(r"\w+", text.casefold())) for text in texts]
    vectors = [{word: n / math.hypot(*own.values()) for word, n in own.items()} for own in counts]
    summed: Counter[str] = Counter()
    for vector in vectors:
        summed.update(vector)
    support = [sum(weight * summed[word] for word, weight in vector.items()) for vector in vectors]
    return [support.index(max(support))] if texts else []


def chosen_texts(recipe: Any, problem: Question, samples: list[Sample]) -> list[str]:
    settings = recipe.settings
    texts = [sample.text for sample in samples if settings.trust_truncated or not sample.truncated]
    if settings.self_training == "sealong":
        return [texts[i] for i in most_typical(texts)]
    ballots = ballots_of([(text, False) for text in texts], recipe.checker_for(problem), False)
    return [texts[i] for i in agreeing(ballots)] if texts else []


def stages(recipe: Any, problems: list[Question]) -> list[Stage]:
    settings = recipe.settings

    def label(folder: Path) -> None:
        from ...common.evaluation import solving
        from ...common.sampling.generation import Sampler, Sampling
        from ...common.system import world
        from ...common.weights.loading import load_chat

        source = kept_start(RunFolder(folder.parents[1])) or solving.locate_model(recipe, settings.model)
        chat = load_chat(source, settings)
        # This stage runs on the first process alone, and vLLM starts on all of them together.
        alone = recipe if world.size() == 1 else type(recipe)(settings.model_copy(update={"engine": "local"}))
        engine = solving.load_engine(alone.workload(), source, chat)
        sampler = Sampler(engine, chat, Sampling.for_training(settings), derive(settings.seed, "self-labels"))
        records = []
        with engine.session():
            for start in range(0, len(problems), CHUNK):
                own = problems[start : start + CHUNK]
                drawn = recipe.draw(own, sampler, settings.vote_count)
                for row, samples in enumerate(drawn, start):
                    records += [{"row": row, "text": text} for text in chosen_texts(recipe, problems[row], samples)]
        log.info(f"{settings.self_training}: kept {len(records):,} responses to {len(problems):,} questions.")
        write_jsonl(folder.parent / CHOSEN, records)

    def examples(folder: Path) -> list[Conversation]:
        records = read_jsonl(folder / CHOSEN)
        return [[*recipe.conversation(problems[record["row"]]), assistant(record["text"])] for record in records]

    most = len(problems) * (settings.vote_count if settings.self_training == "lmsi" else 1)
    return [Preparation("self-labels", label), Supervised("sft", settings.sft, most, examples)]
