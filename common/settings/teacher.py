"""The settings of a model that is asked, not trained: a teacher or a judge."""

import os
import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from .fields import Resume, Section, Source

DEFAULT_KEY = "OPENAI_API_KEY"
AUTO = "auto"
"""In place of a variable's name: `DEFAULT_KEY` where that key belongs, and no key anywhere else."""
_OPENAI = re.compile(r"https://([a-z0-9-]+\.)?api\.openai\.com(:443)?(/.*)?", re.IGNORECASE)


def plain_address(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("write it as http(s)://HOST[:PORT]/v1")
    if "@" in parts.netloc or parts.query:
        raise ValueError("settings are saved with the run, so keep keys out of the address. Use api_key_env")
    return url.rstrip("/")


def is_openai(url: str) -> bool:
    """Whether it is OpenAI's own address, or the one that the user has put in its place."""
    return bool(_OPENAI.fullmatch(url)) or url.rstrip("/") == os.environ.get("OPENAI_BASE_URL", "").strip().rstrip("/")


def key_variable(url: str, api_key_env: str | None) -> str | None:
    """The variable whose value is sent to `url`, if any."""
    if api_key_env == AUTO:
        return DEFAULT_KEY if is_openai(url) else None
    return api_key_env or None


def variable_name(name: str | None) -> str | None:
    if name and name != AUTO and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("give the upper-case name of an environment variable, not the key itself")
    return name or None


class TeacherSettings(Section):
    model: Source = ""
    """The model to ask: a Hub id or a folder, or with `base_url` the endpoint's name for it."""
    base_url: Annotated[str | None, AfterValidator(lambda url: plain_address(url) if url else None)] = None
    """An OpenAI-compatible endpoint, such as https://api.openai.com/v1. Unset: the model runs here."""
    api_key_env: Annotated[str | None, AfterValidator(variable_name), Resume.ALWAYS] = AUTO
    """The variable that holds the key; null sends none. `auto`: OPENAI_API_KEY, for OpenAI or OPENAI_BASE_URL only."""
    max_new_tokens: PositiveInt = 512
    """The most tokens in one of this model's replies."""
    temperature: NonNegativeFloat = 0.0
    """This model's sampling temperature; 0 decodes greedily."""
    concurrency: Annotated[PositiveInt, Resume.ALWAYS] = 8
    """Most requests in flight, or sequences that a local model decodes at once."""
    retries: Annotated[NonNegativeInt, Resume.ALWAYS] = 5
    """Further attempts after a rate limit, a time-out or a server error."""
    timeout: Annotated[PositiveFloat, Resume.ALWAYS] = 120.0
    """Seconds to wait for one reply from an endpoint."""
    image_size: PositiveInt | None = None
    """Images are shrunk to this longest side, in pixels, before this model sees them."""


class JudgeSettings(TeacherSettings):
    """The model that judges by a rubric, and what a trained judge compares with."""

    max_new_tokens: Annotated[PositiveInt, Resume.RL] = 1024
    """The most tokens in one of the judge's turns."""
    turns: Annotated[int, Field(ge=1, le=2)] = 1
    """With 2, a rubric's judge first picks the criteria on which the replies differ, and then rereads and scores."""
    reference: str | None = None
    """For `judge:RUN`: the column of replies that completions are set against. Unset: one with a usual name."""
