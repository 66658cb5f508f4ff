"""Values of every kind that `torch.save` keeps, and a description that shows all that can differ between two."""

import dataclasses
import enum
import io
import json
import re
from collections import Counter, OrderedDict, defaultdict, deque
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from kubetrain.state import tree
from kubetrain.state.splitting import split

QUANTIZED_OR_MERE_LABEL = re.compile(r"torch\.(q.*|u?int[1-7])")
DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
DTYPES = [each for each in DTYPES if not QUANTIZED_OR_MERE_LABEL.fullmatch(str(each))]
if torch.__version__ < "2.10":  # It cannot copy this type, so a checkpoint refuses it.
    DTYPES.remove(torch.float4_e2m1fn_x2)


class Pair(NamedTuple):
    left: object
    right: object


@dataclasses.dataclass(frozen=True, slots=True)
class Recipe:
    bits: int
    scale: object


@dataclasses.dataclass
class Tally:
    count: int


class Phase(enum.IntEnum):
    WARM = 1


class Options(dict):
    pass


class Tagged(torch.Tensor):
    pass


class Codes(torch.Tensor):
    """Keeps tenths in int8, and rounds whatever is copied into it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32, device=codes.device)
        self.codes, self.recipe = codes, Recipe(8, 0.1)
        return self

    def __repr__(self):
        return f"Codes({self.codes})"

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        aten, (first, *others) = torch.ops.aten, args
        if isinstance(first, cls) and function is aten.copy_.default:
            first.codes.copy_(getattr(others[0], "codes", None) if isinstance(others[0], cls) else others[0] * 10)
            return first
        if function in (aten.detach.default, aten.clone.default):
            return cls(function(first.codes))
        return function(*(each.codes / 10 if isinstance(each, cls) else each for each in args), **kwargs or {})


def permuted(tensor, random):
    """The same values, with the dimensions in another order in memory."""
    order = random.sample(range(tensor.ndim), tensor.ndim)
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)


def dense(random, dtype=None):
    dtype, shape = dtype or random.choice(DTYPES), [random.randint(0, 9) % 4 for _ in range(random.randint(0, 3))]
    raw = torch.tensor(list(random.randbytes(np.prod(shape, dtype=int) * dtype.itemsize)), dtype=torch.uint8)
    tensor = (raw % 2 if dtype is torch.bool else raw).view(dtype) if raw.numel() else torch.empty(0, dtype=dtype)
    return permuted(tensor.view(shape), random).detach()


def matrix(random):
    return torch.tensor([[random.choice([0, 0, random.random()]) for _ in range(4)] for _ in range(4)])


def with_note(value):
    value.note = "kept"
    return value


def views(random):
    flat = torch.tensor([random.random() for _ in range(12)])
    return [flat[2:], flat[4:10].view(2, 3).T, flat[8:]]


TENSORS = {
    "dense": dense,
    "uncoalesced": lambda random: torch.sparse_coo_tensor(
        [[2, 0, 2]], matrix(random)[:3], [5, 4], check_invariants=True
    ),
    "coo": lambda random: matrix(random).to_sparse(),
    "csr": lambda random: matrix(random).to_sparse_csr(),
    "csc": lambda random: matrix(random).to_sparse_csc(),
    "bsr": lambda random: matrix(random).to_sparse_bsr((2, 2)),
    "bsc": lambda random: matrix(random).to_sparse_bsc((2, 1)),
    "wrapper": lambda random: Codes(dense(random, torch.int8)),
}
LEAVES = TENSORS | {
    "every other column": lambda random: matrix(random)[:, ::2],
    "expanded": lambda random: matrix(random)[0].expand(3, 4),
    "views": views,
    "conjugate": lambda random: torch.complex(matrix(random), matrix(random)).conj(),
    "quantized": lambda random: torch.quantize_per_tensor(matrix(random), 0.1, 3, torch.quint8),
    "by channel": lambda random: torch.quantize_per_channel(
        matrix(random), torch.full([4], 0.1), torch.arange(4), 1, torch.qint8
    ),
    "parameter": lambda random: nn.Parameter(matrix(random).T),
    "trainable": lambda random: matrix(random).requires_grad_(),
    "subclass": lambda random: with_note(matrix(random).as_subclass(Tagged)),
    "with attribute": lambda random: with_note(matrix(random)),
    "array": lambda random: np.asfortranarray(matrix(random).numpy()),
    "numpy scalars": lambda random: [np.float64(random.random()), np.str_("é"), np.zeros((0, 2), "i2")],
    "numbers": lambda random: [random.random(), float("-inf"), float("nan"), -0.0, 2**70, 1 + 2j, True, None],
    "text": lambda random: ["$tensor", b"\0\xff", bytearray(b"ab"), range(1, 9, 2)],
    "of torch": lambda random: [torch.bfloat16, torch.device("cpu"), torch.Size([2, 3]), torch.sparse_coo],
    "enum": lambda random: Phase.WARM,
    "counter": lambda random: Counter(a=2),
    "sets": lambda random: [{1, "a"}, frozenset([(1, 2)])],
}
CONTAINERS = {
    "list": lambda one, other: [one, other],
    "tuple": lambda one, other: (one, other),
    "dict": lambda one, other: {"b": one, "a": other},
    "odd keys": lambda one, other: {"$b": one, (1, None): other, Phase.WARM: 0},
    "ordered": lambda one, other: with_note(OrderedDict(b=one, a=other)),
    "defaultdict": lambda one, other: defaultdict(list, b=one, a=other),
    "deque": lambda one, other: deque([one, other], 3),
    "namedtuple": Pair,
    "dataclass": lambda one, other: [Recipe(4, one), Tally(other)],
    "dict subclass": lambda one, other: with_note(Options(b=one, a=other)),
    "shared": lambda one, other: [(both := [one]), other, both, other],
}


def any_value(random, depth=2):
    if depth and random.random() < 0.6:
        return random.choice([*CONTAINERS.values()])(any_value(random, depth - 1), any_value(random, depth - 1))
    return random.choice([*LEAVES.values()])(random)


def described(value):
    """Each line is one part: its class, its layout, its bytes, and with which earlier part it shares memory."""
    lines, seen, storages = [], {}, {}

    def of_tensor(tensor, path):
        lines.append(f"{path}: {tensor.dtype} {tensor.layout} {tuple(tensor.shape)} {tensor.requires_grad}")
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return
        if tensor.is_quantized:
            lines.append(f"{path}: {tensor.int_repr().tolist()} {tensor.dequantize().tolist()}")
        elif tensor.is_sparse:
            lines.append(f"{path}: {tensor._indices().tolist()} {tensor._values().tolist()} {tensor.is_coalesced()}")
        elif tensor.layout is not torch.strided:
            lines.append(f"{path}: {tensor.values().tolist()} {tensor.to_dense().tolist()}")
        elif tensor.numel():
            raw = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).flatten().view(torch.uint8)
            first, address = storages.setdefault(tensor.untyped_storage().data_ptr(), (path, tensor.data_ptr()))
            lines.append(f"{path}: {tensor.stride()} {raw.tolist()} at {first} + {tensor.data_ptr() - address}")

    def walk(item, path):
        lines.append(f"{path} is a {type(item).__name__}")
        is_changeable = isinstance(item, list | dict | set | deque | torch.Tensor | np.ndarray | Tally)
        if is_changeable and seen.setdefault(id(item), (path, item))[0] != path:
            lines.append(f"{path} is {seen[id(item)][0]}")
            return
        if isinstance(item, torch.Tensor):
            of_tensor(item, path)
        elif isinstance(item, dict):
            lines.append(f"{path}: {list(item)} {getattr(item, 'default_factory', '')}")
            for key, each in item.items():
                walk(each, f"{path}/{key}")
        elif isinstance(item, list | tuple | deque):
            lines.append(f"{path}: {len(item)} of {getattr(item, 'maxlen', '')}")
            for index, each in enumerate(item):
                walk(each, f"{path}/{index}")
        elif isinstance(item, Recipe):
            walk(item.scale, f"{path}/{item.bits} bits")
        elif isinstance(item, np.ndarray):
            lines.append(f"{path}: {item.dtype} {item.shape} {item.flags.c_contiguous} {item.tolist()}")
        elif not isinstance(item, Tally):
            lines.append(f"{path}: {sorted(map(repr, item)) if isinstance(item, set | frozenset) else item!r}")
        for name, each in {} if isinstance(item, enum.Enum) else getattr(item, "__dict__", {}).items():
            walk(each, f"{path}.{name}")

    walk(value, "")
    return lines


def through_torch(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_format(value):
    notes, tensors = split(value)
    stored = {key: torch.empty(each.shape, dtype=each.dtype).copy_(each.detach()) for key, each in tensors.items()}
    return tree.join(json.loads(json.dumps(notes, allow_nan=False)), stored)
