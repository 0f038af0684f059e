"""What all parts of the schema share."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _not_a_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


Auto = Literal["auto"]
Number = Annotated[float, BeforeValidator(_not_a_bool)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Count = Annotated[int, BeforeValidator(_not_a_bool), Field(ge=0)]
PositiveCount = Annotated[Count, Field(ge=1)]


class Section(BaseModel):
    """A block of settings. The docstring under each key is its entry in the manual."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
