"""The built-in models and their losses compile with no graph break."""

import pytest
import torch

from runner.models.gpt import GPT
from runner.models.resnet import ResNet18
from runner.models.vit import ViT
from runner.tasks.classification import Classification
from runner.tasks.language import LanguageModelling
from runner.train.objective import Objective

GPT_SIZES = dict(vocab_size=32, width=8, layers=1, heads=2)
IMAGE_SIZES = dict(classes=3, channels=1, image_size=8)
MODELS = {
    "gpt": lambda: GPT(**GPT_SIZES),
    "gpt, recomputed": lambda: GPT(**GPT_SIZES, checkpoint_activations=True, loss_chunk=5),
    # Compiled dropout draws other masks, so its probability is negligible here.
    "vit": lambda: ViT(**IMAGE_SIZES, patch_size=4, width=8, layers=1, heads=2, mlp_width=8, dropout=1e-9),
    "resnet18": lambda: ResNet18(**IMAGE_SIZES),
}


@pytest.mark.slow
@pytest.mark.parametrize("uses_autocast", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", MODELS)
def test_a_training_loss_is_one_graph_and_equals_the_eager_loss(name, uses_autocast):
    def compute_loss(function):
        torch.manual_seed(0)
        with torch.autocast("cpu", enabled=uses_autocast):
            return function(batch)

    torch.compiler.reset()
    if name.startswith("gpt"):
        task, batch = LanguageModelling(), tuple(torch.randint(32, (2, 2, 4)))
    else:
        task, batch = Classification(label_smoothing=0.1), (torch.randn(2, 1, 8, 8), torch.tensor([0, 2]))
    objective = Objective(MODELS[name](), task)
    compiled = torch.compile(objective, backend="eager", fullgraph=True, dynamic=False)
    torch.testing.assert_close(compute_loss(compiled), compute_loss(objective))
