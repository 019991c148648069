"""The language model's parameters."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidatorFunctionWrapHandler, field_validator, model_validator

import latebloom as lb

Rate = Annotated[float, Field(ge=0, lt=1)]


class LanguageModelParams(lb.Params):
    lr: float = Field(3e-3, ge=0)
    window: int = Field(64, ge=1)

    hidden: int = Field(128, ge=1)
    budget: float | None = Field(None, ge=1, allow_inf_nan=False)
    layers: int = Field(1, ge=1)
    embedding_ratio: float = Field(0.25, gt=0, allow_inf_nan=False)
    tied: bool = False
    input_dropout: Rate = 0.0
    layer_dropout: Rate = 0.0
    output_dropout: Rate = 0.0

    evaluation: Literal["deterministic", "arithmetic", "geometric", "power", "dynamic"] = "deterministic"
    samples: int = Field(10, ge=1)
    power: float = Field(0.5, allow_inf_nan=False)
    dropout_multiplier: float = Field(1.0, ge=0)
    temperature: Annotated[float, Field(gt=0)] | Literal["fit"] = 1.0
    temperature_tokens: int = Field(10_000, ge=1)
    dynamic_lr: float = Field(3e-4, ge=0)
    dynamic_decay: float = Field(0.002, ge=0)
    dynamic_eps: float = Field(2e-5, gt=0)
    dynamic_batches: int = Field(50, ge=1)
    token_file: str | None = None

    @field_validator("temperature", mode="wrap")
    @classmethod
    def _one_message(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value)
        except ValueError:
            raise ValueError(f'needs a number above 0 or "fit", got {value!r}.') from None

    @model_validator(mode="after")
    def _something_survives_dropout(self) -> Self:
        rate = max(self.input_dropout, self.layer_dropout, self.output_dropout)
        if rate * self.dropout_multiplier >= 1:
            raise ValueError(f"dropout_multiplier takes a rate of {rate:g} to 1 or more. Keep it below {1 / rate:g}.")
        return self
