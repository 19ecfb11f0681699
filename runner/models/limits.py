"""The largest values that the built-in models accept. docs/config.md lists them."""

from typing import Annotated

from pydantic import Field

LayerCount = Annotated[int, Field(gt=0, le=10_000)]
