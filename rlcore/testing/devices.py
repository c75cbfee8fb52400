"""This suite runs a small piece of work for each thing that a device declares. It needs the hardware."""

import torch
import torch.nn.functional as F

from rlcore import fused_ops
from rlcore.contracts import DeviceCapability
from rlcore.testing.base import ContractSuite, requires


class DeviceSuite(ContractSuite):
    """Tests a device against plain torch on the CPU."""

    kind = "device"

    def test_computes_and_accounts_for_memory(self) -> None:
        """A matrix product must be right, the memory figures plausible, and the collective backend installed."""
        device = self.fresh()
        assert device.available()
        ones = torch.ones(512, 512, dtype=device.dtype, device=device.activate())
        product = ones @ ones
        device.synchronize()
        assert product.eq(512).all()
        free, total = device.memory()
        assert 0 < free < total
        assert device.peak_memory() >= ones.nbytes
        assert torch.distributed.is_backend_available(device.collective_backend)

    @requires(DeviceCapability.COMPILE)
    def test_compiled_function_equals_the_plain_one(self) -> None:
        """torch.compile must build a whole graph for a SwiGLU."""
        gate, up = _random(2, 8, 32)
        place = self.fresh().activate()
        found = torch.compile(fused_ops.swiglu, fullgraph=True)(gate.to(place), up.to(place))
        _assert_close(found, fused_ops.swiglu(gate, up), 1e-4)

    @requires(DeviceCapability.FLEX_ATTENTION)
    def test_flex_attention_has_the_gradient_of_plain_attention(self) -> None:
        """Engines train through compiled flex_attention, so its backward pass must run too."""
        from torch.nn.attention.flex_attention import flex_attention

        plain = _random(1, 2, 128, 64).requires_grad_()
        F.scaled_dot_product_attention(plain, plain, plain).square().sum().backward()
        states = plain.detach().to(self.fresh().activate(), copy=True).requires_grad_()
        output = torch.compile(flex_attention)(states, states.clone(), states.clone())
        assert isinstance(output, torch.Tensor)
        output.square().sum().backward()
        assert states.grad is not None and plain.grad is not None
        _assert_close(states.grad, plain.grad, 1e-2)

    @requires(DeviceCapability.GROUPED_MM)
    def test_grouped_matrix_product_equals_a_loop(self) -> None:
        """The product must be right in bf16, also with an expert that gets no rows."""
        rows = _random(48, 128).bfloat16()
        matrices = _random(3, 64, 128).bfloat16().transpose(1, 2)  # as a linear layer stores its weights
        ends = torch.tensor([16, 16, 48], dtype=torch.int32)
        place = self.fresh().activate()
        found = torch._grouped_mm(rows.to(place), matrices.to(place), ends.to(place))
        _assert_close(found.float(), fused_ops.grouped_mm(rows.float(), matrices.float(), ends), 1e-2)

    @requires(DeviceCapability.TRITON)
    def test_triton_kernel_runs(self) -> None:
        """A kernel must compile for the device and write to its memory."""
        from rlcore.testing.triton_kernel import double

        values = torch.arange(16.0, device=self.fresh().activate())
        double[(1,)](values)
        assert values.tolist() == list(range(0, 32, 2))

    @requires(DeviceCapability.CUDA_GRAPHS)
    def test_replayed_graph_sees_new_inputs(self) -> None:
        """A captured graph must compute from what its input holds at the time of the replay."""
        values = torch.zeros(4, device=self.fresh().activate())
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            doubled = 2 * values
        values.fill_(3)
        graph.replay()
        assert doubled.tolist() == [6] * 4

    @requires(DeviceCapability.FUSED_OPS)
    def test_fused_ops_equal_plain_torch(self) -> None:
        """There must be at least one fused op, and each must have the output and gradients of its plain form."""
        device = self.fresh()
        errors = fused_ops.errors_of(device.fused_ops(), device.activate(), device.dtype)
        assert errors, "fused_ops() has no op"
        assert all(error <= fused_ops.tolerance(device.dtype) for error in errors.values()), errors

    @requires(DeviceCapability.BACKENDS)
    def test_has_settings_for_any_server(self) -> None:
        """A plugin may bring a library that the device has never heard of, which must not be an error."""
        device = self.fresh()
        device.prepare_backend("an_unknown_library")
        for package in ("vllm", "sglang", "an_unknown_library"):
            flags, variables = device.server_settings(package)
            assert all(isinstance(text, str) for text in (*flags, *variables, *variables.values()))

    @requires(DeviceCapability.DIAGNOSIS)
    def test_says_what_is_missing_if_it_is_unavailable(self) -> None:
        """`rlcore doctor` prints these sentences, so there must be one on a machine without the hardware."""
        device = self.fresh()
        missing = device.missing()
        assert isinstance(missing, list) and all(isinstance(sentence, str) and sentence for sentence in missing)
        assert missing or device.available()


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _assert_close(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    assert (found.cpu() - expected).norm() <= tolerance * expected.norm()
