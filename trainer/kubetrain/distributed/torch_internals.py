"""Every private name of torch that kubetrain uses.

A user's image can have any torch from 2.9 on, and a private name can vanish or change its meaning in any release. So
each function here takes the private way only on the releases that CI and `make test-versions` run, and a public way
with the same result on all others. Nothing private is looked up at import. For the last section there is no public way.
"""

import contextlib
import json
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import has_torch_function_unary
from torch.utils.data import DataLoader

TESTED_RELEASES = ("2.9", "2.10", "2.11", "2.13")
# Nightly and vendors' builds, such as 2.10.0a0, are taken from between two releases.
_major, _minor, _patch = torch.__version__.partition("+")[0].split(".", 2)
is_tested = f"{_major}.{_minor}" in TESTED_RELEASES and _patch.isdecimal()

_BACKWARD = Tensor.backward
_TORCHS_OPTIMIZERS = {
    kind for kind in vars(torch.optim).values() if isinstance(kind, type) and issubclass(kind, Optimizer)
}
_STEP_WRAPPER = Optimizer.profile_hook_step(print).__code__ if is_tested else None
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_LAZY_BATCH_NORMS = (nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)

# The step. The wrappers of `backward()` and `step()` are a fifth of a small one.


def backward(loss: Tensor) -> None:
    is_plain = type(loss).backward is _BACKWARD and not has_torch_function_unary(loss)
    if is_tested and is_plain and loss.requires_grad and loss.dtype.is_floating_point:
        torch.autograd.graph._engine_run_backward(
            (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
    else:
        loss.backward()


def is_only_torch(optimizer: Optimizer, *, under_a_scheduler: bool = False) -> bool:
    """Whether a step is known to run nothing but torch's own arithmetic.

    `under_a_scheduler` overlooks the wrapper by which a scheduler of torch's notes that the step has been called.
    """
    if not (is_tested and type(optimizer) in _TORCHS_OPTIMIZERS):
        return False
    module = Optimizer.step.__globals__
    step: Any = optimizer.step
    if under_a_scheduler and getattr(step, "__globals__", None) is vars(torch.optim.lr_scheduler):
        step = step.__wrapped__
    return (
        getattr(step, "__code__", None) is _STEP_WRAPPER
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and not (module["_global_optimizer_pre_hooks"] or module["_global_optimizer_post_hooks"])
    )


def step(optimizer: Optimizer) -> None:
    if is_only_torch(optimizer) and not torch.autograd.profiler._is_profiler_enabled:
        type(optimizer).step.__wrapped__(optimizer)  # type: ignore[attr-defined]
    else:
        optimizer.step()


def multiply_and_check(tensors: list[Tensor], factor: Tensor, found: Tensor) -> None:
    """Multiply fp32 tensors of one device in place, and set `found` to 1 if any element was not finite."""
    if is_tested:
        # This is the kernel behind GradScaler. It costs a tenth of `isfinite` on each tensor.
        torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, factor)
    else:
        found.masked_fill_(~torch.stack([each.isfinite().all() for each in tensors]).all(), 1.0)
        multiply(tensors, factor.reshape(()))


def multiply(tensors: list[Tensor], factor: Tensor) -> None:
    if is_tested:
        torch._foreach_mul_(tensors, factor)
    else:
        for tensor in tensors:
            tensor.mul_(factor)


def local_shard(distributed: Any) -> Tensor:
    """This rank's part of a DTensor. `to_local` takes ten times as long."""
    shard: Tensor = distributed._local_tensor.detach() if is_tested else distributed.detach().to_local()
    return shard


def sparse_values(tensor: Tensor) -> Tensor:
    return tensor._values() if is_tested else tensor.values()


# Buffers.


def lazy_copy(tensor: Tensor) -> Tensor:
    """A copy that shares the tensor's memory until something writes to either, where torch can see all writes."""
    # Memory that NumPy or a file shares is not resizable. Writes from that side would go unseen.
    if is_tested and tensor.untyped_storage().resizable():
        return torch._lazy_clone(tensor.detach())
    return tensor.detach().clone()


def is_still_shared(tensor: Tensor, copy: Tensor) -> bool:
    """Whether nothing has written to the tensor since `lazy_copy`. False also if that is not known."""
    address = torch._C._data_address if is_tested else id  # type: ignore[attr-defined]
    return bool(address(tensor) == address(copy))


def saved_buffer_names(module: nn.Module) -> list[str]:
    """The names of the module's own buffers that belong in its state."""
    names = [name for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)]
    if is_tested or not names:
        return [name for name in names if name not in module._non_persistent_buffers_set]
    state = module.state_dict(keep_vars=True)
    return [name for name in names if name in state]


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm if is_tested else _BATCH_NORMS + _LAZY_BATCH_NORMS)


# Collectives.


def broadcast(tensors: Sequence[Tensor], source: int, group: Any, bucket_bytes: int) -> None:
    if is_tested:
        dist._broadcast_coalesced(group, list(tensors), bucket_bytes, source)
        return
    for tensor in tensors:
        dense = tensor.contiguous()
        # As bytes, since gloo and NCCL each lack some types.
        dist.broadcast(dense.reshape(-1).view(torch.uint8), source, group=group)
        if dense is not tensor:
            tensor.copy_(dense)


def abort_process_groups(known: Sequence[Any]) -> None:
    """The public way reaches only the `known` groups, and so not those that a task has made for itself."""
    if is_tested:
        dist.distributed_c10d._abort_process_group()
    else:
        # Side by side, because one communicator's abort can wait for another's.
        with ThreadPoolExecutor(len(known)) as threads:
            list(threads.map(lambda group: group.abort(), known))


def unfinished_nccl_collectives() -> list[str] | None:
    """The state of each, "scheduled" or "started", by NCCL's flight recorder. None if there is none to ask."""
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", None) if is_tested else None
    if dump is None:
        return None
    entries = json.loads(dump(includeCollectives=True, onlyActive=True)).get("entries", [])
    return [entry["state"] for entry in entries if not entry["retired"]]


# Checkpoints and loaders.


def only_copies_on_loading(model: nn.Module) -> bool:
    """Whether `load_state_dict` is known to run nothing but torch's own code."""
    if not is_tested:
        return False
    code: list[Any] = [model.load_state_dict]
    for each in model.modules():
        hooks = [*each._load_state_dict_pre_hooks.values(), *each._load_state_dict_post_hooks.values()]
        code += [each._load_from_state_dict, each.set_extra_state, *(getattr(hook, "hook", hook) for hook in hooks)]
    return all((getattr(each, "__module__", None) or "").startswith("torch.") for each in code)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """On a GPU, in a few kernels."""
    if is_tested and targets:
        torch._foreach_copy_(targets, sources)
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def end_workers(loader: DataLoader[Any]) -> None:
    """At once. Otherwise they end when the loader is collected, which a traceback can put off."""
    if is_tested and loader._iterator is not None:
        loader._iterator._shutdown_workers()  # type: ignore[attr-defined]


# What torch has no public way to do. These are used on every release.

HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def tensor_tables(module: nn.Module, *, buffers: bool) -> list[dict[str, Any]]:
    """The dicts that hold a module's own parameters, and buffers if asked. Any tensor can be put in them."""
    return [module._parameters, module._buffers] if buffers else [module._parameters]


def has_persistent_workers(loader: DataLoader[Any]) -> bool:
    """Whether they have been started. Only their start draws a seed."""
    return loader._iterator is not None


def forget_persistent_workers(loader: DataLoader[Any]) -> None:
    end_workers(loader)
    loader._iterator = None


def reduce_once(ddp: Any, order: Sequence[Tensor]) -> None:
    """Has DDP see its gradients arrive in this order, by which it then lays out its buckets for good."""
    with torch.enable_grad():
        ddp.reducer.prepare_for_forward()
        ddp.reducer.prepare_for_backward([])
        for parameter in order:
            parameter.sum().backward()
    for parameter in order:
        parameter.grad = None


def writes_to(tensor: Tensor) -> int:
    """How often it has been changed in place, but for changes through `.data`."""
    return tensor._version


def reset_method(module: nn.Module) -> Callable[[], None] | None:
    """MultiheadAttention and Transformer keep theirs private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


@contextlib.contextmanager
def without_fsdps_marks(model: nn.Module) -> Iterator[None]:
    """Transformers' `generate` waits for all ranks if it finds this mark on the model."""
    marked: list[Any] = [each for each in model.modules() if vars(each).get("_is_fsdp_managed_module")]
    for module in marked:
        module._is_fsdp_managed_module = False
    try:
        yield
    finally:
        for module in marked:
            module._is_fsdp_managed_module = True


@contextlib.contextmanager
def before_each_gather(check: Callable[[Tensor, int], None]) -> Iterator[None]:
    """Calls `check` with this rank's tensor and the group's size, for each gather that expects one shape from all.

    A dispatch mode would see them too, but it changes which kernels run, and so the last bits of a resumed run.
    """

    def checking(method: Callable[..., Any]) -> Any:
        def check_and_gather(group: Any, *args: Any, **kwargs: Any) -> Any:
            if len(args) >= 2 and len({each.shape for each in _tensors_in(args[0])}) == 1:
                check(_tensors_in(args[1])[0], group.size())
            return method(group, *args, **kwargs)

        return torch.compiler.disable(check_and_gather)

    names = ("allgather", "_allgather_base", "all_gather_single")
    methods = {name: vars(dist.ProcessGroup)[name] for name in names if name in vars(dist.ProcessGroup)}
    for name in methods:
        setattr(dist.ProcessGroup, name, checking(getattr(dist.ProcessGroup, name)))
    try:
        yield
    finally:
        for name, method in methods.items():
            setattr(dist.ProcessGroup, name, method)


def _tensors_in(nested: Any) -> list[Tensor]:
    return [nested] if isinstance(nested, Tensor) else [tensor for each in nested for tensor in _tensors_in(each)]


def reduce_unused_too(root: Any, units: Iterable[Any]) -> None:
    """Make FSDP2 reduce a zero for a parameter that this rank did not use, so that all reduce the same tensors."""
    if hasattr(root, "set_reduce_scatter_unused_params"):
        root.set_reduce_scatter_unused_params(True)
        return
    # Older releases leave such a parameter out, and then abort, or add up the gradients of different parameters.
    for unit in units:
        if group := unit._get_fsdp_state()._fsdp_param_group:
            _fill_in_before_reducing(group)


def _fill_in_before_reducing(group: Any) -> None:
    reduce = group.post_backward

    def fill_in_and_reduce(*unused: Any) -> None:
        for each in group.fsdp_params:
            whole = getattr(each, "_unsharded_param", None)
            if whole is not None and whole.requires_grad and whole.grad is None:
                whole.grad = torch.zeros_like(whole)
        reduce(*unused)

    group.post_backward = fill_in_and_reduce


def versions_in(state: Any) -> dict[str, Any]:
    """What the modules have noted beside a `state_dict()` for their loaders, by prefix."""
    return {prefix: dict(notes) for prefix, notes in getattr(state, "_metadata", {}).items()}


def with_versions(state: Mapping[str, Any], versions: Mapping[str, Any]) -> dict[str, Any]:
    """Attach the modules' versions, without which `load_state_dict` assumes each module's first version."""
    versioned: Any = OrderedDict(state)
    versioned._metadata = OrderedDict((prefix, dict(notes)) for prefix, notes in versions.items())
    return versioned  # type: ignore[no-any-return]


def loaders_of(module: nn.Module) -> list[Any]:
    """The functions that get to see its stored tensors before they are copied."""
    hooks = module._load_state_dict_pre_hooks.values()
    return [module._load_from_state_dict, *(getattr(each, "hook", each) for each in hooks)]


def coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and the values. The public way needs it coalesced, which changes the order of later sums."""
    return tensor._indices(), tensor._values()


def make_subclass(kind: Any, values: Tensor, requires_grad: bool) -> Tensor:
    return Tensor._make_subclass(kind, values, requires_grad)  # type: ignore[no-any-return]


def make_wrapper(
    kind: Any, device: torch.device, shape: list[int], strides: list[int], offset: int, dtype: Any, requires_grad: bool
) -> Tensor:
    return Tensor._make_wrapper_subclass(  # type: ignore[no-any-return]
        kind, shape, strides, offset, dtype=dtype, device=device, requires_grad=requires_grad
    )


def without_subclass_functions() -> contextlib.AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()


def is_cast(operator: Any) -> bool:
    """Whether it is the operator behind `to()`."""
    return operator is torch.ops.aten._to_copy.default


def written_or_viewed(operator: Any) -> set[int | str]:
    """The positions and the names of the arguments that an operator writes to, or returns a view of."""
    arguments = enumerate(operator._schema.arguments)
    return {key for place, each in arguments if each.alias_info for key in (place, each.name)}


def make_quantized(integers: Tensor, *scaling: Any) -> Tensor:
    """`scaling` is the scale and the zero point, and the axis if they go by channel."""
    make: Any = (
        torch._make_per_channel_quantized_tensor if len(scaling) == 3 else torch._make_per_tensor_quantized_tensor
    )
    return make(integers, *scaling)  # type: ignore[no-any-return]
