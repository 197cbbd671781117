"""A linear layer that uses hopgt's product where that beats torch's."""

from torch import Tensor, nn

from hopgt.ops.dispatch import allows_own_derivative
from hopgt.ops.linear import has_kernel, linear


class Linear(nn.Linear):
    """`torch.nn.Linear`. The kernel takes a matrix `x`, and only some: see `has_kernel`."""

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if has_kernel(x, weight) and allows_own_derivative(x, weight, bias):
            return linear(x, weight, bias)
        return nn.functional.linear(x, weight, bias)
