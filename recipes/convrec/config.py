"""ConvRec-R1's settings."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ...common.settings import Settings, StageSettings
from ...common.settings.fields import Fraction, Resume, Section, Source, template
from ...common.teacher import TeacherSettings


class DemonstrationSettings(Section):
    use_given: bool = True
    """If training rows hold a finished `demonstration`, train on those and ask no teacher."""
    share: Fraction = 1.0
    """Share of the training rows that get a demonstration."""
    limit: PositiveInt | None = None
    """Most rows that get one."""
    remap: bool = True
    """Spread the teacher's items over similar catalog items. Off: only its exact matches count."""
    reflect: bool = True
    """Have the teacher rate the best candidates."""
    adjust: bool = True
    """Fit a weight and a bias per item to the training rows' targets."""
    describe: bool = True
    """For Remap, have the teacher describe each item that has no description. Off: its name is embedded."""
    embedder: Source = "sentence-transformers/all-MiniLM-L6-v2"
    """A sentence-transformers model, or `builtin:ngrams`, which compares spelling and needs no download."""
    embedder_remote_code: bool = False
    """Run the embedder repository's own code."""
    context_weight: NonNegativeFloat = 1.0
    """Remap's λ: the weight of the dialogue's similarity to each item."""
    candidates: PositiveInt = 100
    """Items that the teacher rates for each dialogue."""
    rating_weight: NonNegativeFloat = 0.5
    """Weight of a rating, which runs from −2 to 2."""
    weight_penalty: PositiveFloat = 0.01
    """Adjust's penalty on ‖w − 1‖², against a likelihood summed over rows."""
    bias_penalty: PositiveFloat = 0.01
    """Adjust's penalty on ‖b‖²."""
    adjust_iterations: PositiveInt = 100
    """Most L-BFGS iterations. Each reads every row's scores about once."""

    list_prompt: Annotated[str, template("dialogue")] = (
        "{dialogue}\n\nName the {count} {things} that you would recommend next in this conversation, best first. "
        "Put each on its own line, with its year in brackets if it has one, and write nothing else."
    )
    """Asks the teacher for its zero-shot list."""
    describe_prompt: Annotated[str, template("item")] = (
        "This is from a catalog of {things}: {item}\n\nGive five keywords for it, then sum it up in two sentences."
    )
    """Asks the teacher for an item's description."""
    rating_prompt: Annotated[str, template("dialogue", "candidates")] = (
        "{dialogue}\n\nHow well would each of these {things} suit the user in the conversation above?\n\n"
        "{candidates}\n\nRate every one from -2 (a bad fit) to 2 (an excellent fit). Write one line for each, "
        "as NUMBER: RATING, and nothing else."
    )
    """Asks the teacher to rate a numbered list."""


class ConvRecSettings(Settings):
    catalog: Source = ""
    """The items that may be recommended: a `title`, and optionally a `year`, `id` and `description`."""
    catalog_columns: dict[Literal["title", "year", "id", "description"], str] = {}
    """Field → the name of its column in the catalog."""
    reddit_folder: Source = "processed_datasets"
    """The unpacked archive that the sources and the catalog `builtin:reddit-v2` are read from."""
    things: str = "items"
    """What the prompts call the items."""
    list_length: PositiveInt = 20
    """Items in a list (N)."""
    prompt: Annotated[str, template("dialogue")] = (
        "{dialogue}\n\nRecommend {count} {things}, best first, one on each line and nothing else."
    )
    """The prompt that the model is trained and evaluated under."""
    keep_instruction: bool = False
    """If a row includes an instruction, as Reddit-v2's do, use it instead of `prompt`."""
    matching: Literal["exact", "films"] = "exact"
    """A line names an item by its whole name; or as the authors' code reads films, without brackets."""
    year_tolerance: NonNegativeInt | None = None
    """Years by which two mentions of a title may differ and still be the same item. Unset: 2 for `films`, else 0."""
    exclude_seen: bool = True
    """An item that the dialogue already names is never a hit, a demonstration or a prediction."""

    credit: Annotated[Literal["rank", "list"], Resume.RL] = "rank"
    """An advantage for each rank, or one for the whole list from its DCG."""
    reward: Annotated[Literal["exp_inf", "log_decay", "exp_decay"], Resume.RL] = "exp_inf"
    """A rank's reward: whether it is a hit; the DCG from that rank on; or later hits, divided by `decay` per rank."""
    decay: Annotated[float, Field(ge=1), Resume.RL] = 2.0
    """Γ of `exp_decay`."""
    last_stage: Literal["rl", "dpo"] = "rl"
    """`dpo`: DPO on the best and worst of the SFT model's lists, with the steps, batch and rate that RL would have."""
    dpo_beta: PositiveFloat = 0.1
    """DPO's β."""
    exact_filter: bool = False
    """`filtered_*` read lines as the authors' code does: only a catalog item's exact title and year survive."""
    exact_rewards: Annotated[bool, Resume.RL] = True
    """In training, a hit must spell its catalog item exactly: same letter case, same year."""
    length_penalty: Annotated[NonNegativeFloat, Resume.RL] = 0.1
    """Negative advantage of stopping early, and of every token after item N."""
    stop_bonus: Annotated[NonNegativeFloat, Resume.RL] = 0.1
    """Advantage of stopping after exactly N items."""

    ratio: Literal["token", "sequence", "segment"] = "segment"
    """The span over which the importance ratio is a geometric mean. A segment is a rank."""
    average: Literal["token", "sequence", "segment", "fixed"] = "segment"
    """What weighs equally in the loss. `segment` is the paper's 1/(GN)."""
    clip_low: Annotated[float, Field(ge=0, lt=1)] = 0.06
    """Ratios are clipped below 1 − this."""
    clip_high: NonNegativeFloat = 0.08
    """Ratios are clipped above 1 + this."""
    kl_weight: NonNegativeFloat = 1e-3
    """Weight of the KL penalty towards the SFT model."""

    teacher: TeacherSettings = TeacherSettings(max_new_tokens=1024)
    demonstrations: DemonstrationSettings = DemonstrationSettings()
    sft: StageSettings = StageSettings(learning_rate=5e-5)

    @property
    def confines_to_catalog(self) -> bool:
        return bool(self.constrain) and not self.reply_pattern
