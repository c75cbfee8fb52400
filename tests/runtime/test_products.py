"""oneDNN's products equal torch's own. These tests choose oneDNN on any processor, and for any size."""

import itertools

import pytest
import torch

from rlcore import testing
from rlcore.logprobs import head
from rlcore.runtime import products
from rlcore.testing.base import ModelSuite
from rlcore_fsdp import fused
from rlcore_fsdp.engine import FsdpEngine


@pytest.fixture(autouse=True)
def always_onednn(monkeypatch):
    monkeypatch.setattr(products, "_FEWEST_PRODUCTS", 1)
    for module in (products, fused):
        monkeypatch.setattr(module, "prefers_onednn", lambda: True)


def layouts(rows, columns):
    """Contiguous, transposed, sliced and repeated."""
    yield torch.randn(rows, columns)
    yield torch.randn(columns, rows).T
    yield torch.randn(rows + 2, 2 * columns + 3)[2:, 3::2]
    yield torch.randn(1, columns).expand(rows, -1)


@pytest.mark.parametrize(("rows", "inner", "columns"), [(37, 70, 19), (1, 70, 19), (37, 1, 19), (37, 70, 1), (0, 5, 3)])
def test_values_and_gradients_in_any_layout(rows, inner, columns):
    torch.manual_seed(0)
    for left, right, upstream in itertools.product(
        layouts(rows, inner), layouts(inner, columns), layouts(rows, columns)
    ):
        factors = [left.detach().requires_grad_(), right.detach().requires_grad_()]
        found = products.matmul(*factors)
        expected = (factors[0].double() @ factors[1].double()).float()
        is_dense = right.is_contiguous() or right.T.is_contiguous()
        assert ("OneDnn" in found.grad_fn.name()) == (rows > 0 and is_dense)
        results = [(each, *torch.autograd.grad(each, factors, upstream)) for each in (found, expected)]
        torch.testing.assert_close(*results, atol=3e-5, rtol=1e-5)


def test_a_product_is_added_in_parts(monkeypatch):
    monkeypatch.setattr(head, "_CPU_BLOCK", 100)
    torch.manual_seed(0)
    total, left, right = torch.randn(37, 19), torch.randn(70, 37).T, torch.randn(70, 19)
    expected = (total.double() + left.double() @ right.double()).float()
    head.add_product(total, left, right)
    torch.testing.assert_close(total, expected, atol=3e-5, rtol=1e-5)


class TestEngine(ModelSuite):
    component = FsdpEngine()
    architectures = {"qwen2": {}}  # Its q, k and v have biases.
    suite = testing.EngineSuite
    started, _compare, _tolerance, _objective = suite.started, suite._compare, suite._tolerance, suite._objective
    _oracle_loss = suite._oracle_loss
    test_gradient = suite.test_gradient_is_that_of_a_padded_forward_pass

    def test_adapters_on_the_output_layer_and_a_quantised_base(self, model):
        self.suite._compare_with_peft(self, model, lora_targets=["all-linear", "lm_head"], quantization="nf4")
