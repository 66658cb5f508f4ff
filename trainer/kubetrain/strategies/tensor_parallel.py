"""Splits linear layers among the ranks along `tensor`, by a Hugging Face model's own plan and the task's.

The weights become DTensors, and torch works out the collectives. A layer takes and gives plain tensors.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from kubetrain.api.errors import FieldError, did_you_mean
from kubetrain.distributed.exchanges import with_gradient_times
from kubetrain.strategies.expert_parallel import is_experts
from kubetrain.strategies.transformers_models import transformers_models

_OUTPUTS, _INPUTS = "outputs", "inputs"


class Split(NamedTuple):
    features: str | None
    """Which are split. None for a module that is whole, and works on split features, as a norm for each head does."""
    hides_it: bool = False
    """Whether it takes and gives whole features all the same."""

    def apply(self, module: Any, mesh: Any) -> None:
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        if self.features is None:
            module.register_forward_pre_hook(partial(_scale_input_gradient, 1 / mesh.size()))
            module.register_forward_hook(partial(_scale_output_gradient, mesh.size()))
            return
        by_output = self.features == _OUTPUTS
        for name, weight in list(module.named_parameters(recurse=False)):
            cut = Shard(_dimension_of(module, self.features) if weight.ndim > 1 else 0)
            own = distribute_tensor(
                weight.detach(), mesh, [cut if by_output or weight.ndim > 1 else Replicate()], src_data_rank=None
            )
            setattr(module, name, nn.Parameter(own, weight.requires_grad))
        whole, split = Replicate(), Shard(-1)
        outside = whole if self.hides_it else split
        module.register_forward_pre_hook(
            partial(_distribute_input, mesh, *((whole, whole) if by_output else (outside, split)))
        )
        module.register_forward_hook(partial(_localize_output, outside if by_output else whole))


STYLES = {
    "colwise": Split(_OUTPUTS),
    "rowwise": Split(_INPUTS),
    "colwise_gather_output": Split(_OUTPUTS, hides_it=True),
    "rowwise_split_input": Split(_INPUTS, hides_it=True),
    "replicated_with_grad_allreduce": Split(None),
}
_PLANS_THAT_TRANSFORMERS_LACKS = {
    "gpt2": {
        "h.*.attn.c_attn": "colwise_gather_output",  # Its queries, keys and values are one matrix.
        "h.*.attn.c_proj": "rowwise_split_input",
        "h.*.mlp.c_fc": "colwise",
        "h.*.mlp.c_proj": "rowwise",
    }
}


def plan_for(task: Any, blocks: list[nn.Module], degree: int) -> dict[nn.Module, Split]:
    """Of a model's own plan, only what is inside a block counts. So the embeddings and the head keep their tie."""
    styles: dict[str, str] = {}
    in_blocks = {each for block in blocks for each in block.modules() if not is_experts(each)}
    for path, model in transformers_models(task).items():
        body = f"{model.base_model_prefix}." * (model.base_model is not model)
        ours = _PLANS_THAT_TRANSFORMERS_LACKS.get(model.config.model_type, {})
        own = {body + pattern: style for pattern, style in ours.items()} or model.tp_plan or {}
        matched = {
            name: style for name, style in _matched(model, own).items() if model.get_submodule(name) in in_blocks
        }
        if "colwise" in (style for name, style in matched.items() if name.endswith(("q_proj", "k_proj"))):
            check_heads(model, degree, "tensor")
        styles |= {f"{path}.{name}".lstrip("."): style for name, style in matched.items()}
    for pattern, style in task.tensor_parallel_plan().items():
        if not (matched := _matched(task, {pattern: style})):
            hint = did_you_mean(pattern, dict(task.named_modules()))
            raise _refusal(f'"{pattern}" in tensor_parallel_plan() matches no module.{hint}')
        styles |= matched
    if not styles:
        raise _refusal("the task has no plan for it. Define tensor_parallel_plan(), or remove this.")
    uses = [id(each) for _, each in task.named_parameters(remove_duplicate=False)]
    plan = {}
    for name, style in styles.items():
        if style not in STYLES:
            raise _refusal(f'the plan has "{style}" for {name}. The known styles are {", ".join(STYLES)}.')
        for module, split in _with_adapters(name, task.get_submodule(name), STYLES[style]):
            if split.features:
                _check_layer(name, module, split.features, degree, uses)
            plan[module] = split
    return plan


@contextlib.contextmanager
def refusing_omissions(task: nn.Module, plan: Mapping[nn.Module, Split]) -> Iterator[None]:
    """Around a pass. A module that works on split features gets a part of its gradient, unless the plan has it."""
    planned, are_split = {each for module in plan for each in module.modules()}, False

    def follow(split: Split, *_: object) -> None:
        nonlocal are_split
        are_split = split.features == _OUTPUTS

    def check(name: str, *_: object) -> None:
        if are_split:
            raise _refusal(
                f"{name} trains between a colwise layer and a rowwise one, and the plan leaves it out. If it works on "
                "their features, give it the style replicated_with_grad_allreduce in tensor_parallel_plan()."
            )

    with contextlib.ExitStack() as hooks:
        for name, module in task.named_modules():
            trains = any(each.requires_grad for each in module.parameters(recurse=False))
            if (split := plan.get(module)) and split.features and not split.hides_it:
                hooks.enter_context(module.register_forward_pre_hook(partial(follow, split)))
            elif trains and module not in planned and ".lora_" not in name:
                hooks.enter_context(module.register_forward_pre_hook(partial(check, name)))
        yield


def check_heads(model: Any, degree: int, option: str) -> None:
    config = model.config.get_text_config()
    for field in ("num_attention_heads", "num_key_value_heads"):
        if (heads := getattr(config, field, None)) and heads % degree:
            raise FieldError(
                ("strategyOptions", option),
                f"{type(model).__name__}'s {field}, {heads}, cannot be split among {degree} ranks.",
            )


def _matched(model: nn.Module, plan: Mapping[str, str]) -> dict[str, str]:
    """A star stands for one part of a name."""
    patterns = {re.compile(re.escape(each).replace(r"\*", "[^.]+")): style for each, style in plan.items()}
    return {
        name: style for name, _ in model.named_modules() for each, style in patterns.items() if each.fullmatch(name)
    }


def _with_adapters(name: str, module: Any, split: Split) -> Iterator[tuple[nn.Module, Split]]:
    """Of LoRA's two matrices, the one that has the split features is split, and the other stays whole."""
    if not (split.features and hasattr(module, "lora_A")):
        yield module, split
        return
    if module.lora_variant:
        raise _refusal(f"{name} has a variant of LoRA, and only the plain one can be split.")
    matrices = module.lora_B if split.features == _OUTPUTS else module.lora_A
    yield from ((each, split) for each in (module.base_layer, *matrices.values()))


def _check_layer(name: str, module: Any, features: str, degree: int, uses: list[int]) -> None:
    if type(module) is not nn.Linear and type(module).__name__ != "Conv1D":
        raise _refusal(f"{name} is a {type(module).__name__}, and only linear layers can be split.")
    if uses.count(id(module.weight)) > 1:
        raise _refusal(f"the weight of {name} is tied to another, so it must stay whole.")
    if (size := module.weight.shape[_dimension_of(module, features)]) % degree:
        raise _refusal(f"the {size} {features} of {name} cannot be split among {degree} ranks.")


def _dimension_of(module: nn.Module, features: str) -> int:
    """Transformers' Conv1D is a linear layer whose weight is transposed."""
    return int((features == _INPUTS) == isinstance(module, nn.Linear))


def _refusal(why: str) -> FieldError:
    return FieldError(("strategyOptions", "tensor"), why)


def _distribute_input(mesh: Any, given: Any, wanted: Any, module: nn.Module, args: tuple[Tensor]) -> Any:
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(args[0], mesh, [given], run_check=False).redistribute(placements=[wanted])


def _localize_output(wanted: Any, module: nn.Module, args: Any, output: Any) -> Any:
    # A copy, since a change in place to a view would drop the hook by which FSDP2 gathers for the backward pass.
    return output.redistribute(placements=[wanted]).to_local().clone()


def _scale_input_gradient(factor: float, module: nn.Module, args: tuple[Tensor, ...]) -> Any:
    return with_gradient_times(args[0], factor), *args[1:]


def _scale_output_gradient(factor: float, module: nn.Module, args: Any, output: Tensor) -> Tensor:
    return with_gradient_times(output, factor)
