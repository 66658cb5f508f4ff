"""Which parameters an iteration used on any rank.

Sharded strategies reduce a zero for a parameter that had no gradient. Plain torch leaves such a parameter alone, while
a zero would let momentum and weight decay move it.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from kubetrain.distributed.world import World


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

    def find_unused(self, parameters: Sequence[Tensor], world: World, receive: Callable[[list[Tensor]], None]) -> None:
        """The answer comes with the ranks' next sum, the one that decides on the step. Also starts the next count."""
        used, self._used = self._used, [0.0] * len(self._used)
        world.sum_with_next(
            used, lambda counts: receive([each for each, count in zip(parameters, counts, strict=True) if not count])
        )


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
