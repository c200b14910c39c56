"""The paper's two self-training baselines: sample once from the starting model, choose responses, and fine-tune."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...common.data.questions import Question
from ...common.method import Method
from ...common.runs.folder import RunFolder
from ...common.runs.weights import kept_start
from ...common.samples import Conversation, Sample, assistant
from ...common.stages import Preparation, Stage, Supervised
from ...common.system.errors import log
from ...common.system.files import read_jsonl, write_jsonl
from ...common.system.seeds import derive
from .answers import ballots_of
from .config import SpineSettings
from .method import vote_rewards

CHOSEN = "self-labels/responses.jsonl"
CHUNK = 256


def most_typical(texts: Sequence[str]) -> str:
    """SEALONG: argmax_i Σ_j cos(y_i, y_j), the response of least Bayes risk. The vectors are word counts."""
    counts = [Counter(re.findall(r"\w+", text.casefold())) for text in texts]
    vectors = [{word: n / math.hypot(*words.values()) for word, n in words.items()} for words in counts]
    summed: Counter[str] = Counter()
    for vector in vectors:
        summed.update(vector)
    support = [sum(weight * summed[word] for word, weight in vector.items()) for vector in vectors]
    return texts[support.index(max(support))]


def chosen_texts(recipe: Any, problem: Question, samples: list[Sample]) -> list[str]:
    """The responses to fine-tune on. LMSI takes all that give the majority answer."""
    settings = recipe.settings
    texts = [sample.text for sample in samples if settings.trust_truncated or not sample.truncated]
    if not texts or settings.self_training == "sealong":
        return [most_typical(texts)] if texts else []
    ballots = ballots_of([(text, False) for text in texts], recipe.for_problem(problem).checker_for(problem), False)
    return [text for text, agrees in zip(texts, vote_rewards(ballots), strict=True) if agrees]


class SelfTraining(Method[SpineSettings, Question]):
    """Replaces RL with LMSI or SEALONG, when `self_training` names one."""

    task: Any

    def stages(self, problems: list[Question]) -> list[Stage]:
        recipe, settings = self.task, self.settings
        if settings.self_training == "off":
            return super().stages(problems)

        def label(folder: Path) -> None:
            from ...common.evaluation import solving
            from ...common.sampling.generation import Sampler, Sampling
            from ...common.system import world
            from ...common.weights.loading import load_chat

            source = kept_start(RunFolder(folder.parents[1])) or solving.locate_model(recipe, settings.model)
            chat = load_chat(source, settings)
            # Only the first process runs this stage, but starting vLLM needs all of them, so it samples locally.
            alone = settings if world.size() == 1 else settings.model_copy(update={"engine": "local"})
            workload = replace(recipe.for_problem(problems[0]).workload(), generated_tokens=recipe.generated_tokens())
            engine = solving.load_engine(replace(workload, settings=alone), source, chat)
            sampler = Sampler(engine, chat, Sampling.for_training(settings), derive(settings.seed, "self-labels"))
            records = []
            with engine.session():
                for start in range(0, len(problems), CHUNK):
                    drawn = recipe.draw(problems[start : start + CHUNK], sampler, settings.vote_count)
                    for row, samples in enumerate(drawn, start):
                        records += [{"row": row, "text": text} for text in chosen_texts(recipe, problems[row], samples)]
            log.info(f"{settings.self_training}: kept {len(records):,} responses to {len(problems):,} questions.")
            write_jsonl(folder.parent / CHOSEN, records)

        def examples(folder: Path) -> list[Conversation]:
            records = read_jsonl(folder / CHOSEN)
            return [[*recipe.conversation(problems[record["row"]]), assistant(record["text"])] for record in records]

        most = len(problems) * (settings.vote_count if settings.self_training == "lmsi" else 1)
        return [Preparation("self-labels", label), Supervised("sft", settings.sft, most, examples)]
