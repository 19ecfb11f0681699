"""Language modelling. Inputs and targets are (batch, positions) token ids; the targets are already shifted."""

from typing import Any

from torch import Tensor, nn

from runner.tasks.cross_entropy import CrossEntropyTask


class LanguageModelling(CrossEntropyTask):
    def metrics(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        return {"loss": self.compute_loss(model, batch, 0.0)}

    def summarise(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        return means | {"perplexity": means["loss"].exp()}
