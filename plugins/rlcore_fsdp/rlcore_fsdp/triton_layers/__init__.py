"""Decoder layers of the common architectures, written on Triton kernels in place of torch.compile."""
