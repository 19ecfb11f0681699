"""State follows the memory order of channels-last and transposed weights, and the results do not depend on it."""

import pytest
import torch
from torch import nn

from optimizers import SFAdamW, SFNorMuon
from tests.optimizers.helpers import run_steps, save_and_load


@pytest.mark.parametrize("resumes_channels_last", [True, False])
def test_an_elementwise_rule_keeps_a_kernels_memory_order_and_saves_its_logical_order(resumes_channels_last):
    def train(*memory_formats):
        torch.manual_seed(0)
        model, state = nn.Conv2d(3, 4, (2, 5)).double(), None
        for memory_format in memory_formats:
            optimizer = SFAdamW(model.to(memory_format=memory_format), weight_decay=0.1)
            if state:
                optimizer.load_state_dict(state)
            run_steps(model, optimizer)
            assert optimizer.state[model.weight]["z"].is_contiguous(memory_format=memory_format)
            state = save_and_load(optimizer.state_dict())
        return model.state_dict(), state["state"]

    second_format = torch.channels_last if resumes_channels_last else torch.contiguous_format
    actual, expected = train(torch.channels_last, second_format), train(*[torch.contiguous_format] * 2)
    torch.testing.assert_close(actual, expected, rtol=1e-13, atol=0)


@pytest.mark.parametrize("shape", [(6, 10), (8, 8), (170, 160)])
def test_momentum_takes_the_memory_order_of_transposed_weights(shape):
    def train(is_transposed):
        def store(tensor):
            return tensor.mT.contiguous() if is_transposed else tensor

        torch.manual_seed(0)
        weights = nn.Parameter(store(torch.randn(shape, dtype=torch.float64)))
        optimizer = SFNorMuon([{"params": [weights], "transposed": is_transposed}])
        for _ in range(3):
            weights.grad = store(torch.randn(shape, dtype=torch.float64))
            optimizer.step()
            assert optimizer.state[weights]["tiles"][0]["momentum"].mT.is_contiguous() == is_transposed
            optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
        return store(weights)

    torch.testing.assert_close(train(is_transposed=True), train(is_transposed=False), rtol=0, atol=1e-8)
