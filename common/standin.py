"""A supervised or preference stage that stands in for RL, as a baseline with the same budget."""

from .settings import Settings, StageSettings


def in_place_of_rl(settings: Settings, rows: int, like: StageSettings) -> StageSettings:
    """RL's steps, problems per step, rate, schedule and adapter, so that one sweep tunes both. The rest is `like`'s."""
    steps, warmup = settings.step_count(rows), settings.trl.warmup_steps
    return like.model_copy(
        update={
            "steps": steps if rows or settings.steps is not None else None,
            "epochs": settings.epochs,
            "batch_size": settings.problems // settings.minibatches,
            "learning_rate": settings.learning_rate,
            "schedule": settings.trl.lr_scheduler_type,
            "warmup": warmup if warmup < 1 else min(warmup / max(steps, 1), 0.99),
            "lora_rank": settings.lora_rank,
        }
    )
