"""Mapping and slicing nested batches."""

from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner.data.pytree import list_tensors, map_tensors, slice_batch
from runner.errors import UserError

Pair = namedtuple("Pair", "first second")


@dataclass
class Wrapper:
    content: object


def build_container_strategy(children):
    mappings = st.dictionaries(st.sampled_from("abc"), children)
    sequences = st.lists(children, max_size=3) | st.tuples(children) | st.builds(Pair, children, children)
    return sequences | mappings | mappings.map(UserDict) | st.builds(Wrapper, children)


@given(
    st.recursive(
        st.integers(0, 9).map(lambda n: torch.arange(5) + n) | st.just("text"), build_container_strategy, max_leaves=8
    )
)
def test_a_micro_batch_has_the_structure_of_its_batch(tree):
    before, micro_batch = map_tensors(torch.Tensor.tolist, tree), slice_batch(tree, range(1, 3), 5)
    assert map_tensors(torch.Tensor.tolist, micro_batch) == map_tensors(lambda t: [int(t[0]) + 1, int(t[0]) + 2], tree)
    assert map_tensors(torch.Tensor.tolist, tree) == before and type(micro_batch) is type(tree)
    assert len(list_tensors(micro_batch)) == str(tree).count("tensor(")


def test_slicing_a_tensor_without_a_batch_dimension_is_an_error():
    batch = {"x": torch.ones(5), "edges": torch.ones(2, 7)}
    assert slice_batch(batch, range(5), 5) is batch
    with pytest.raises(UserError, match=r"shape \(2, 7\)"):
        slice_batch(batch, range(2), 5)
