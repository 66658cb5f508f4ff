"""Splits each sequence among the ranks along `context`, from a Hugging Face model's first layer to its last.

For attention the ranks trade their tokens for heads, so the model's own function sees whole sequences and its own mask.
The embeddings, the head and the loss see whole sequences too, and so need no care for padding, packing or labels.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from kubetrain.api.errors import FieldError
from kubetrain.distributed.exchanges import all_to_all, with_gradient_times
from kubetrain.strategies.tensor_parallel import check_heads
from kubetrain.strategies.transformers_models import transformers_models

MODEL_TYPES = (
    *("gemma", "gemma3_text", "gpt2", "granite", "llama", "mistral", "mixtral", "olmo2", "phi3"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3"),
)
"""Those whose layers are known to use a token's position and its neighbours in attention alone. A test runs each."""
_LENGTH = "whole_length"
_OF_EACH_LAYER = ("output_hidden_states", "output_router_logits")


class ContextParallel:
    def __init__(self, task: nn.Module, mesh: Any, tensor_degree: int) -> None:
        self._mesh, self._ranks, self._models = mesh, mesh.size(), list(transformers_models(task).values())
        self._is_attending = False
        if not self._models:
            raise _refusal("it needs a model of Transformers, and the task has none.")
        for model in self._models:
            if model.config.model_type not in MODEL_TYPES:
                raise _refusal(
                    f"it is not known to be right for {model.config.model_type}, only for {', '.join(MODEL_TYPES)}."
                )
            check_heads(model, self._ranks * (tensor_degree if model.tp_plan else 1), "context")
            (layers,) = [each for each in model.base_model.children() if isinstance(each, nn.ModuleList)]
            for layer in layers:
                layer.register_forward_pre_hook(partial(self._cut, model.config, layer is layers[0]), with_kwargs=True)
            layers[-1].register_forward_hook(self._join, with_kwargs=True)

    @contextlib.contextmanager
    def attending(self) -> Iterator[None]:
        """To be entered around a forward pass and its backward pass. Outside it, each rank runs whole sequences."""
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as functions

        with contextlib.ExitStack() as stack:
            for name in {model.config._attn_implementation for model in self._models}:
                functions[name] = partial(self._attend, functions.get(name, _eager))
                stack.callback(functions.pop, name)
            self._is_attending = True
            stack.callback(setattr, self, "_is_attending", False)
            yield

    def _own_part(self, tensor: Tensor) -> Tensor:
        """Of the tokens, which are the last dimension but one."""
        padded = functional.pad(tensor, (0, 0, 0, -tensor.shape[-2] % self._ranks))
        return padded.chunk(self._ranks, dim=-2)[int(self._mesh.get_local_rank())].contiguous()

    def _cut(self, config: Any, is_first: bool, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._is_attending:
            return None
        for name in _OF_EACH_LAYER:
            if kwargs.get(name, getattr(config, name, False)):
                raise _refusal(f"each rank has only its own tokens in a layer, so it cannot give {name}.")
        kwargs = kwargs | {_LENGTH: kwargs["position_ids"].shape[-1]}
        if rotations := kwargs.get("position_embeddings"):
            kwargs["position_embeddings"] = tuple(map(self._own_part, rotations))
        return (self._own_part(args[0]) if is_first else args[0], *args[1:]), kwargs

    def _join(self, layer: nn.Module, args: Any, kwargs: dict[str, Any], own: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor, Shard

        if not self._is_attending:
            return own
        parts = DTensor.from_local(with_gradient_times(own, self._ranks), self._mesh, [Shard(1)], run_check=False)
        return parts.full_tensor()[:, : kwargs[_LENGTH]].contiguous()

    def _attend(self, function: Callable[..., Any], module: nn.Module, *args: Any, **options: Any) -> Any:
        if (length := options.pop(_LENGTH, None)) is None:
            return function(module, *args, **options)
        query, key, value, *rest = args
        if key.shape[2] != query.shape[2]:
            raise _refusal("it cannot go on from a cache of keys. Generate within trainer.unsharded().")
        group, ranks = self._mesh.get_group(), self._ranks

        def by_head(own: Tensor) -> Tensor:
            parts = all_to_all(own.unflatten(1, (ranks, -1)).movedim(1, 0), group)
            return parts.movedim(0, 2).flatten(2, 3)[:, :, :length]

        result = function(module, by_head(query), by_head(key), by_head(value), *rest, **options)[0]
        padded = functional.pad(result, (0, 0, 0, 0, 0, -length % ranks))
        return all_to_all(padded.unflatten(1, (ranks, -1)).movedim(1, 0), group).movedim(0, 2).flatten(2, 3), None


def _eager(module: nn.Module, *args: Any, **options: Any) -> Any:
    return sys.modules[type(module).__module__].eager_attention_forward(module, *args, **options)


def _refusal(why: str) -> FieldError:
    return FieldError(("strategyOptions", "context"), why)
