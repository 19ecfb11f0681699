"""The values that the built-in data sets accept. docs/config.md lists the largest."""

from typing import Annotated

from pydantic import Field, PositiveFloat

NonEmptyString = Annotated[str, Field(min_length=1)]
Context = Annotated[int, Field(gt=0, le=32_768)]
ValFraction = Annotated[float, Field(gt=0, lt=1)]
ImageSize = Annotated[int, Field(gt=0, le=4096)]
WorkerCount = Annotated[int, Field(ge=0, le=256)]
OperationCount = Annotated[int, Field(ge=0, le=100)]
Magnitude = Annotated[int, Field(ge=0, le=30)]
Mixup = Annotated[float, Field(ge=0, allow_inf_nan=False)]
LabelSmoothing = Annotated[float, Field(ge=0, lt=1)]
Mean = list[float] | None
Std = list[PositiveFloat] | None
