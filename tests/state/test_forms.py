"""What `torch.save` keeps of a value, the format keeps too, or it names what it cannot hold."""

import sys
from collections import UserDict
from random import Random

import numpy as np
import pytest
import torch

import kubetrain as kt
from kubetrain.state import tree
from kubetrain.state.comparison import differences
from kubetrain.state.model_file import ModelFile
from kubetrain.state.splitting import split
from tests.support.odd_values import (
    CONTAINERS,
    DTYPES,
    LEAVES,
    Codes,
    Options,
    Pair,
    Tally,
    any_value,
    dense,
    described,
    through_format,
    through_torch,
    with_note,
)
from tests.support.processes import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_comes_back(value):
    back = through_format(value)
    assert described(back) == described(value)
    assert list(differences(value, back)) == []


@pytest.mark.parametrize("kind", LEAVES)
def test_each_kind_of_value_comes_back_as_it_was(kind):
    assert_comes_back({"it": LEAVES[kind](Random(0))})


@pytest.mark.parametrize("kind", CONTAINERS)
def test_each_kind_of_container_comes_back_as_it_was(kind):
    assert_comes_back({"it": CONTAINERS[kind](torch.ones(2), np.ones(2))})


def test_every_dtype_comes_back():
    assert len(DTYPES) > 20
    assert_comes_back([dense(Random(number), dtype) for dtype in DTYPES for number in range(4)])


def test_random_values_come_back_as_from_torch_save():
    for seed in range(200):
        value = any_value(Random(seed), depth=3)
        assert described(through_format(value)) == described(through_torch(value)), seed


def test_a_sparse_tensor_is_stored_sparse_and_a_view_without_the_rest_of_its_storage():
    large = torch.zeros(10**6)
    edges = torch.sparse_coo_tensor([[1], [2]], [3.0], [10**6, 10**6], check_invariants=True)
    _, tensors = split([edges, large[10:20], large[15:30], large[-1].expand(10**6)])
    assert sum(each.nbytes for each in tensors.values()) < 200


def holds_itself():
    (items := []).append(items)
    return items


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (object, "object at it"),
        (lambda: Pair(1, print), "builtin_function_or_method at it/1"),
        (holds_itself, "list that contains itself at it/0"),
        (lambda: torch.empty(2, device="meta"), "tensor on the meta device at it"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested tensor at it"),
        (lambda: torch.empty(2, dtype=torch.uint4), "Tensor of torch.uint4"),
        (lambda: np.ma.masked_array([1, 2], [True, False]), "NumPy MaskedArray of int64 at it"),
        (lambda: np.array([None]), "NumPy ndarray of object at it"),
    ],
)
def test_what_cannot_be_held_is_named(make, named):
    with pytest.raises(kt.MisconfigurationException, match=f"cannot hold the {named}"):
        split({"it": make()})


def test_a_class_is_never_imported_and_only_a_container_can_do_without_its_own():
    notes, tensors = split([Pair(1, 2), Tally(3), Codes(torch.ones(2, dtype=torch.int8))])
    for node in notes:
        next(iter(node.values()))["class"] = "antigravity:Gone"
    assert tree.join(notes[0], tensors) == (1, 2)
    for node in notes[1:]:
        with pytest.raises(kt.MisconfigurationException, match="holds a antigravity:Gone, and there is no such class"):
            tree.join(node, tensors)
    assert "antigravity" not in sys.modules


def test_only_a_dataclass_is_built_from_attributes_alone():
    with pytest.raises(kt.MisconfigurationException, match="no such class"):
        tree.join({"$object": {"class": "random:Random", "value": None, "attributes": {}}}, {})


def test_a_class_of_a_script_is_found_in_its_module_and_no_other_of_its_name_is_taken(monkeypatch):
    with monkeypatch.context() as as_script:
        as_script.setattr(Tally, "__module__", "__main__")
        as_script.setattr(sys.modules["__main__"], "__file__", "/code/odd_values.py", raising=False)
        notes, _ = split(Tally(3))
    assert tree.join(notes, {}) == Tally(3)
    notes["$object"]["class"] = "another:Tally"
    with pytest.raises(kt.MisconfigurationException, match="no such class"):
        tree.join(notes, {})


@pytest.mark.parametrize(
    ("saved", "back", "said", "has_same_items"),
    [
        (torch.ones(2, 3).T, torch.ones(3, 2), "strides [1, 3] comes back as [2, 1]", False),
        (torch.ones(2), torch.ones(2).half(), "dtype torch.float32 comes back as torch.float16", False),
        (torch.zeros(2), -torch.zeros(2), "other values", False),
        (torch.eye(2).to_sparse(), torch.eye(2), "layout", False),
        (Codes(torch.ones(2, dtype=torch.int8)), Codes(torch.zeros(2, dtype=torch.int8)), "other values", False),
        (Tally(1), Tally(2), "another value", False),
        (with_note(Options()), Options(), "another value", False),
        (np.zeros(2), np.zeros(2, "i8"), "Int64", False),
        (UserDict(a=1), {"a": 1}, "UserDict comes back as a dict", True),
    ],
)
def test_the_comparison_sees_what_differs(saved, back, said, has_same_items):
    found = next(differences({"it": saved}, {"it": back}))
    assert (found.path[:2], said in found.what, found.has_same_items) == ("it", True, has_same_items)


def every_form():
    leaves = {kind: make(Random(0)) for kind, make in LEAVES.items() if kind != "dense"}
    return leaves | {kind: make(torch.ones(2, 3).T, "text") for kind, make in CONTAINERS.items()}


def test_the_forms_that_format_2_has_stored_are_still_read():
    """The file is the model file of `{"forms": every_form()}`, and is never written anew."""
    weights, _ = ModelFile(str(ROOT / "tests/state/format-2-forms.safetensors")).others(torch.device("cpu"))
    now = every_form()
    assert len(weights["forms"]) == 36
    assert described(weights["forms"]) == described({kind: now[kind] for kind in weights["forms"]})
