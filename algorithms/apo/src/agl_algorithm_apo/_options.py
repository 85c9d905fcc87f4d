"""The algorithms' settings."""

from pydantic import Field

from agl.plugin import Options


class TuningOptions(Options):
    prompts: list[str] = Field(
        default=[],
        frozen=True,
        description="The agent's parameters to tune. By default, all its templates.",
    )
    critic: str | None = Field(
        default=None, description="The model that rewrites prompts. By default, the run's."
    )
    critic_engine: str | None = Field(default=None, description="The engine that runs the critic.")
    critic_endpoint: str | None = Field(
        default=None, exclude=True, description="The server that has the critic."
    )
    critic_tokens: int = Field(default=1024, ge=1, description="Caps the critic's replies.")
    temperature: float = Field(
        default=0.0, ge=0, frozen=True, description="Of the rollouts that compare candidates."
    )
    race_tasks: int = Field(
        default=64, ge=1, frozen=True, description="Training tasks that compare candidates."
    )
    max_rollouts: int | None = Field(
        default=None, ge=1, description="Stop when this many are spent. Validation is not counted."
    )
    val_every: int = Field(
        default=20, ge=1, description="Steps between validations. One also runs first and last."
    )


class APOOptions(TuningOptions):
    tasks_per_step: int = Field(
        default=8,
        ge=1,
        description="Tasks that are studied in a step. A comparison begins with as many.",
    )
    study_temperature: float = Field(
        default=0.7, ge=0, description="Of the rollouts that the critic studies."
    )
    beam_width: int = Field(default=2, ge=1, description="How many prompts are kept.")
    rewrites: int = Field(
        default=2,
        ge=0,
        description="Candidates in a step with a rewritten prompt, or a new or reworded lesson.",
    )
    example_sets: int = Field(default=2, ge=0, description="Candidates with examples in a step.")
    max_examples: int = Field(default=4, ge=1, description="Examples in one prompt.")


class SelectOptions(Options):
    models: list[str] = Field(
        default=[], frozen=True, description="The models to compare with the run's."
    )
    target: float | None = Field(
        default=None,
        description="The mean reward to reach. The cheapest model that does is chosen.",
    )
    prices: dict[str, float] = Field(
        default={},
        description="Dollars for a million tokens, by model, where the engine knows no price.",
    )
    temperature: float = Field(
        default=0.0, ge=0, frozen=True, description="Of the rollouts that compare candidates."
    )
    race_tasks: int = Field(
        default=200, ge=1, frozen=True, description="Training tasks that compare candidates."
    )
