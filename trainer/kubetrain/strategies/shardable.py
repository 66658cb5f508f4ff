"""What a model must be like to be sharded."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from kubetrain.state.deferred import Deferred
from kubetrain.state.tensor_forms import is_wrapper
from kubetrain.strategies.strategy import Strategy


def refuse_sparse_gradients(model: nn.Module, strategy: Strategy) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse and module.weight.requires_grad:
            raise strategy.refusal(f"cannot shard the sparse gradients of {name}. Remove sparse=True, or write ddp.")


def refuse_what_cannot_be_cut(model: nn.Module, strategy: Strategy, *, cuts_rows: bool) -> None:
    for name, parameter in model.named_parameters():
        if cuts_rows and parameter.ndim == 0:
            raise strategy.refusal(f"cannot shard the scalar parameter {name}. Give it the shape (1,).")
        if parameter.layout is not torch.strided:
            raise strategy.refusal(f"cannot shard the sparse parameter {name}. Make it dense, or a buffer.")
        if cuts_rows and not isinstance(parameter, Deferred) and is_wrapper(parameter):
            try:
                parameter.detach().chunk(strategy.world.size)
            except (NotImplementedError, AssertionError) as error:
                kind = type(parameter).__name__
                raise strategy.refusal(f"cannot shard {name}, as a {kind} cannot be cut so. Write ddp.") from error
        if parameter.requires_grad and parameter.numel() == 0:
            raise strategy.refusal(f"cannot shard the empty parameter {name}. Freeze it, or make it a buffer.")


def refuse_torchscript(model: nn.Module, strategy: Strategy, *, takes_frozen_traces: bool) -> None:
    """A module from `script` or `load` takes no hooks, which even frozen shards need. One from `trace` does."""
    for name, module in model.named_modules():
        if not isinstance(module, torch.jit.ScriptModule) or not (parameters := list(module.parameters())):
            continue
        is_trace = not isinstance(module, torch.jit.RecursiveScriptModule)
        if not (takes_frozen_traces and is_trace) or any(each.requires_grad for each in parameters):
            raise strategy.refusal(f"cannot shard {name}, which is TorchScript. Use the plain module, or write ddp.")


def refuse_mixed_types(model: nn.Module, together: Iterable[Sequence[Tensor]], strategy: Strategy, where: str) -> None:
    """The parameters of each sequence are reduced in one buffer."""
    for parameters in together:
        by_type = {each.dtype: each for each in parameters if each.requires_grad}
        if len(by_type) > 1:
            names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
            found = " and ".join(f"{names[each]} is {dtype}" for dtype, each in by_type.items())
            raise strategy.refusal(
                f"needs one type for the trainable parameters of {where}, but {found}. Call .float() on those that "
                "train, or write ddp."
            )


def make_contiguous(unit: nn.Module) -> None:
    """FSDP2 and DeepSpeed know no other memory format. The values stay the same."""
    for parameter in unit.parameters():
        if not parameter.is_contiguous():
            parameter.data = parameter.data.contiguous()
