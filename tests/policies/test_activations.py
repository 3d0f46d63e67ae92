import pytest
import torch

from opsarena.policies.networks.activations import tanh_


@pytest.mark.parametrize("transposed", [False, True])
def test_tanh_has_pytorchs_values_and_gradients(transposed):
    sums = (5 * torch.randn(50, 7)).requires_grad_()
    weights = torch.randn(50, 7)
    ours = tanh_(sums.clone().T).T if transposed else tanh_(sums.clone())
    torch.testing.assert_close(ours, sums.tanh())
    torch.testing.assert_close(*(torch.autograd.grad(each, sums, weights) for each in (ours, sums.tanh())))


def test_tanh_is_within_a_few_roundings_everywhere():
    sums = torch.cat([torch.linspace(-12, 12, 1_000_001), torch.logspace(-30, 30, 1001)])
    torch.testing.assert_close(tanh_(sums.clone()).double(), sums.double().tanh(), rtol=5e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tanh_works_in_place_when_acting(dtype):
    with torch.inference_mode():
        sums = torch.tensor([-torch.inf, -0.5, 0.0, 1e-6, 30.0, torch.nan], dtype=dtype)
        expected = sums.tanh()
        assert tanh_(sums) is sums
    torch.testing.assert_close(sums, expected, equal_nan=True)
