"""The algorithms' settings."""

from pydantic import Field

from agl.plugin import Options


class TuningOptions(Options):
    prompts: list[str] = Field(default=[], frozen=True)
    critic: str | None = None
    critic_engine: str | None = None
    critic_endpoint: str | None = Field(default=None, exclude=True)  # it may hold a key
    critic_tokens: int = Field(default=1024, ge=1)
    temperature: float = Field(default=0.0, ge=0, frozen=True)
    race_tasks: int = Field(default=64, ge=1, frozen=True)
    max_rollouts: int | None = Field(default=None, ge=1)
    val_every: int = Field(default=20, ge=1)


class APOOptions(TuningOptions):
    tasks_per_step: int = Field(default=8, ge=1)
    study_temperature: float = Field(default=0.7, ge=0)
    beam_width: int = Field(default=2, ge=1)
    rewrites: int = Field(default=2, ge=0)
    example_sets: int = Field(default=2, ge=0)
    max_examples: int = Field(default=4, ge=1)


class SelectOptions(Options):
    models: list[str] = Field(default=[], frozen=True)
    target: float | None = None
    prices: dict[str, float] = Field(default={})
    """Dollars for a million tokens, where the engine knows no price."""
    temperature: float = Field(default=0.0, ge=0, frozen=True)
    race_tasks: int = Field(default=200, ge=1, frozen=True)
