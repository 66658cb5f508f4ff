"""Which parameters an iteration used on any rank.

Sharded strategies reduce a zero for a parameter that had no gradient. Plain torch leaves such a parameter alone, while
a zero would let momentum and weight decay move it.
"""

from collections.abc import Sequence

from torch import Tensor

from kubetrain.distributed.vote import Verdict


class Usage:
    def __init__(self, count: int) -> None:
        self._used = [0.0] * count
        self._watched: dict[int, Tensor] = {}

    def watch(self, index: int, parameter: Tensor) -> None:
        """`parameter` is the tensor that autograd sees for the parameter of that number."""
        if parameter.requires_grad and self._watched.get(index) is not parameter:
            self._watched[index] = parameter
            parameter.register_post_accumulate_grad_hook(lambda _: self.mark(index))

    def mark(self, index: int) -> None:
        self._used[index] = 1.0

    def take(self) -> list[float]:
        """For the vote. This also starts the next count."""
        used, self._used = self._used, [0.0] * len(self._used)
        return used


def unused(parameters: Sequence[Tensor], verdict: Verdict) -> list[Tensor]:
    return [parameter for parameter, users in zip(parameters, verdict.used, strict=False) if not users]


def leaves_of(loss: Tensor) -> set[Tensor]:
    """The parameters that a backward pass from `loss` would reach."""
    leaves, seen, pending = set(), set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.add(node.variable)
    return leaves
