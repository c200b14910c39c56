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
    """The most training rows that get a demonstration, which bounds the teacher's cost."""
    remap: bool = True
    """Spread the teacher's items over similar catalog items. Off: only its exact matches count."""
    reflect: bool = True
    """Have the teacher rate the best candidates. A row with under 80% of its ratings gets no demonstration."""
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
    """The number of items that the teacher rates for each dialogue."""
    rating_weight: NonNegativeFloat = 0.5
    """Weight of a rating, which runs from −2 to 2."""
    weight_penalty: PositiveFloat = 0.01
    """Adjust's penalty on ‖w − 1‖². The default suits tens of thousands of rows, so raise it for fewer."""
    bias_penalty: PositiveFloat = 0.01
    """Adjust's penalty on ‖b‖². The default suits tens of thousands of rows, so raise it for fewer."""
    adjust_iterations: PositiveInt = 100
    """The most L-BFGS iterations of Adjust, each of which reads every row's scores about once."""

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
    """Maps `title`, `year`, `id` or `description` to the name of its column in the catalog."""
    reddit_folder: Source = "processed_datasets"
    """The unpacked archive that the sources and the catalog `builtin:reddit-v2` are read from."""
    things: str = "items"
    """What the prompts call the items, such as books."""
    list_length: PositiveInt = 20
    """The number of items in a list, N."""
    prompt: Annotated[str, template("dialogue")] = (
        "{dialogue}\n\nRecommend {count} {things}, best first, one on each line and nothing else."
    )
    """The prompt that the model is trained and evaluated under."""
    keep_instruction: bool = False
    """If a row includes an instruction, as Reddit-v2's do, use it instead of `prompt`."""
    matching: Literal["exact", "films"] = "exact"
    """`exact` needs an item's whole name. `films` is the authors' rule, which ignores other brackets and lets years
    differ by 2; ReDial and INSPIRED need it."""
    year_tolerance: NonNegativeInt | None = None
    """Years by which two mentions of a title may differ and still be the same item. Unset: 2 for `films`, else 0."""
    exclude_seen: bool = True
    """An item that the dialogue already names is never a hit, a demonstration or a prediction."""

    credit: Annotated[Literal["rank", "list"], Resume.RL] = "rank"
    """Compute an advantage for each `rank`, or one for the whole `list` from its DCG."""
    reward: Annotated[Literal["exp_inf", "log_decay", "exp_decay"], Resume.RL] = "exp_inf"
    """A rank is rewarded for its own hit (`exp_inf`), for the DCG from there on (`log_decay`), or for its own and later
    hits, divided by `decay` per rank (`exp_decay`)."""
    decay: Annotated[float, Field(ge=1), Resume.RL] = 2.0
    """Γ, the factor by which `reward=exp_decay` divides a hit for each rank that it lies further down."""
    last_stage: Literal["rl", "dpo"] = "rl"
    """After SFT, run `rl`, or `dpo` on the best and worst of the SFT model's lists with RL's steps, batch and rate."""
    dpo_beta: PositiveFloat = 0.1
    """DPO's β, which scales the log-ratios against the SFT model."""
    exact_filter: bool = False
    """`filtered_*` read lines as the authors' code does: only a catalog item's exact title and year survive."""
    exact_rewards: Annotated[bool, Resume.RL] = True
    """In training, a hit must spell its catalog item exactly: same letter case, same year."""
    length_penalty: Annotated[NonNegativeFloat, Resume.RL] = 0.1
    """The negative advantage of stopping early, and of every token after item N. Confined lists never incur it."""
    stop_bonus: Annotated[NonNegativeFloat, Resume.RL] = 0.1
    """The advantage of stopping after exactly N items. Confined lists have a fixed length, and do not get it."""

    ratio: Literal["token", "sequence", "segment"] = "segment"
    """The importance ratio is per `token`, or the geometric mean over a `sequence` or a `segment`, which is a rank."""
    average: Literal["token", "sequence", "segment", "fixed"] = "segment"
    """The loss weighs each `token`, `sequence` or `segment` (rank) equally. `fixed` is Dr. GRPO's denominator."""
    clip_low: Annotated[float, Field(ge=0, lt=1)] = 0.06
    """The importance ratio is clipped below 1 minus this."""
    clip_high: NonNegativeFloat = 0.08
    """The importance ratio is clipped above 1 plus this."""
    kl_weight: NonNegativeFloat = 1e-3
    """Weight of the KL penalty towards the SFT model."""

    teacher: TeacherSettings = TeacherSettings(max_new_tokens=1024)
    demonstrations: DemonstrationSettings = DemonstrationSettings()
    sft: StageSettings = StageSettings(learning_rate=5e-5)

    @property
    def confines_to_catalog(self) -> bool:
        return bool(self.constrain) and not self.reply_pattern
