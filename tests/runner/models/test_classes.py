"""Matching class names, and reordering a classifier's outputs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from runner.models.classes import match_classes, select_classes
from runner.models.vit import ViT


@pytest.mark.parametrize(
    ("model_names", "data_names", "expected"),
    [
        (["cat", "dog"], ["Dog", "cat"], [1, 0]),
        (["sea lion", "caf\u00e9", "dog"], ["cafe\u0301", "Sea_Lion"], [1, 0]),
        (["a", "A"], ["A", "a"], [1, 0]),
        (["crane", "crane", "dog"], ["crane", "dog"], None),
        (["dog", "cat"], ["Dog", "dog"], None),
        (["cat", "dog"], ["cat", "puppy"], None),
    ],
)
def test_classes_match_by_unambiguous_name(model_names, data_names, expected):
    assert match_classes(model_names, data_names) == expected


@given(indices=st.lists(st.integers(0, 4), min_size=2, unique=True))
def test_selected_classes_keep_their_logits(indices):
    torch.manual_seed(0)
    model = ViT(classes=5, channels=1, image_size=4, patch_size=2, width=5, layers=1, heads=1, mlp_width=5)
    images = torch.randn(3, 1, 4, 4)
    expected = model(images)[:, indices]
    assert select_classes(model, indices, 5, 1, 4) and model.training
    torch.testing.assert_close(model(images), expected)


def test_a_class_parameter_outside_the_head_is_detected():
    class OffsetClassifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.offset = nn.Linear(4, 2), nn.Parameter(torch.tensor([0.0, 1.0]))

        def forward(self, images):
            return self.head(images.flatten(1)) + self.offset

    assert not select_classes(OffsetClassifier(), [1, 0], 2, 1, 2)
