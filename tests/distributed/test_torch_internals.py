"""torch's private names are in one module, and its public ways give the same bits."""

import ast
import importlib.util
import multiprocessing

import pytest
import torch
import torch.distributed as dist
from torch import nn

from kubetrain.conformance.ranks import on_ranks
from kubetrain.distributed import torch_internals
from tests.support.processes import ROOT
from tests.support.tasks import Noisy, assert_same, fit, sigterm_at, weights_of

OF_OTHER_LIBRARIES = {
    "Python": "_asdict _replace _fields _exit _current_frames _run_exitfuncs _registry _forkserver _forkserver_pid",
    "urllib3": "_new_conn _prepare_proxy",
    "torchmetrics": "_to_sync _defaults _forward_cache",
    "Lightning": "_start_method _combined_loader _select_data_fetcher _batches_that_stepped",
    "Transformers": "_attn_implementation",
    "torch_xla": "_internal _XLAC _xla_runtime_is_initialized",
    "DeepSpeed": "_get_param_coordinator _invalidate_trace _hp_optimizer_states_linked "
    "_lazy_init_hp_params_optimizer_state",
}


def names_in(tree):
    """Each with whether it is being defined."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr, isinstance(node.ctx, ast.Store) and getattr(node.value, "id", None) == "self"
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name, True
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id, True
        elif isinstance(node, ast.Import | ast.ImportFrom):
            dotted = [getattr(node, "module", None) or "", *(each.name for each in node.names)]
            yield from ((part, False) for name in dotted for part in name.split("."))
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("getattr", "hasattr"):
            yield from ((str(each.value), False) for each in node.args[1:2] if isinstance(each, ast.Constant))


def test_no_other_module_uses_a_private_name_of_torch():
    files = [path for path in (ROOT / "trainer").rglob("*.py") if path.name != "torch_internals.py"]
    found = {path.name: set() for path in files}
    for path in files:
        found[path.name] |= set(names_in(ast.parse(path.read_text())))
    ours = {name for names in found.values() for name, is_defined in names if is_defined}
    allowed = ours | set(" ".join(OF_OTHER_LIBRARIES.values()).split())
    used = {(file, name) for file, names in found.items() for name, _ in names if name not in allowed}
    assert {(file, name) for file, name in used if name.startswith("_") and not name.startswith("__")} == set()


@pytest.mark.parametrize(
    ("version", "is_tested"),
    [("2.9.1+cpu", True), ("2.13.0", True), ("2.14.0", False), ("2.10.0a0+git1", False), ("2.13.0.dev2026", False)],
)
def test_private_names_are_for_tested_releases_and_none_is_needed_to_import(version, is_tested, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.delattr(torch.autograd.graph, "_engine_run_backward")
    module = importlib.util.module_from_spec(spec := importlib.util.find_spec(torch_internals.__name__))
    spec.loader.exec_module(module)
    assert module.is_tested == is_tested


class Everything(Noisy):
    def __init__(self):
        super().__init__(size=32, evaluates=True)
        self.net.insert(1, nn.BatchNorm1d(9))
        self.register_buffer("table", torch.rand(2**8, 2**8).T)
        self.register_buffer("flags", torch.ones(3, dtype=torch.bool))
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def compute_loss(self, batch):
        self.cache = torch.zeros(int(batch[2].sum()))
        return super().compute_loss(batch)


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize(("strategy", "amp"), [("ddp", "apex"), ("fsdp", "native")])
def test_the_public_ways_train_stop_and_resume_to_the_same_bits(strategy, amp, tmp_path):
    def train():
        settings = {"strategy": strategy, "precision": "fp16", "amp": amp, "gradient_clip": {"value": 0.1}}
        private = fit(Everything, **settings)
        torch_internals.is_tested = False
        fit(Everything, output=tmp_path, extensions=[sigterm_at(5)], **settings)
        public = fit(Everything, output=tmp_path, loader_workers=1, **settings)
        assert not multiprocessing.active_children()
        assert public.progress.skipped == private.progress.skipped > 0  # fp16 overflows until it has found its scale.
        return weights_of(public), weights_of(private)

    for public, private in on_ranks(train, 2):
        assert_same(public, private)


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize("is_tested", [True, False])
def test_an_abort_reaches_the_groups_of_a_mesh_and_its_failure_is_not_swallowed(is_tested):
    def abort():
        from kubetrain.distributed.world import abort_device_collectives

        torch_internals.is_tested &= is_tested
        fit(strategy="hsdp")
        aborted, dist.get_backend = set(), lambda: "cpu:gloo,cuda:nccl"
        dist.ProcessGroup.abort = lambda group: 1 / 0
        with pytest.raises(ZeroDivisionError):
            abort_device_collectives()
        dist.ProcessGroup.abort = lambda group: aborted.add(group.group_name)
        abort_device_collectives()
        return len(aborted)

    assert all(count >= 3 for count in on_ranks(abort, 2))


def test_the_flight_recorder_is_asked_where_torch_has_nccl():
    has_one = dist.is_nccl_available() and torch_internals.is_tested
    assert torch_internals.unfinished_nccl_collectives() == ([] if has_one else None)
