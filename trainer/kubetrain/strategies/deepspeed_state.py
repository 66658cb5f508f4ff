"""Reads and writes a DeepSpeed engine's flat partitions by parameter, as whole tensors."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kubetrain.strategies.whole_weights import without_hooks_from


class EngineState:
    def __init__(self, engine: Any, optimizer: Optimizer, groups: list[list[Tensor]], stage: int) -> None:
        import deepspeed

        self._fragments, self._gathered = deepspeed.utils, deepspeed.zero.GatheredParameters
        self._engine, self._optimizer, self._groups, self._stage = engine, optimizer, groups, stage
        zero = engine.optimizer
        self._flats = zero.fp32_partitioned_groups_flat if stage == 3 else zero.single_partition_of_fp32_groups

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """The model is plain and whole meanwhile, and changes reach the optimizer's copy of the weights."""
        model = self._engine.module
        with self._gathered(list(model.parameters()), modifier_rank=0), without_hooks_from(model, "deepspeed"):
            yield
        self._engine.optimizer.refresh_fp32_params()

    def weights(self, task: nn.Module) -> dict[str, Any]:
        wholes = {each: nn.Parameter(self._read(each), each.requires_grad) for each in task.parameters()}
        state = task.state_dict(keep_vars=True)
        state.update({name: wholes[value] for name, value in state.items() if isinstance(value, nn.Parameter)})
        return state

    def optimizer_state(self) -> dict[str, Any]:
        self._link()
        parameters = [parameter for group in self._groups for parameter in group]
        state = {number: self._slots_of(each) for number, each in enumerate(parameters) if each.requires_grad}
        return {
            "state": {number: slots for number, slots in state.items() if slots},
            "param_groups": self._optimizer.param_groups,
        }

    def load_optimizer_state(self, saved: dict[str, Any]) -> None:
        for group, values in zip(self._optimizer.param_groups, saved["param_groups"], strict=True):
            group.update({key: value for key, value in values.items() if key != "params"})
        parameters = [parameter for group in self._groups for parameter in group]
        by_parameter = {parameters[number]: slots for number, slots in saved["state"].items()}
        for index, flat in enumerate(self._flats):
            number = self._engine.optimizer.sub_group_to_group_id[index] if self._stage == 3 else index
            known = [by_parameter[each] for each in self._groups[number] if each in by_parameter]
            # A flat piece has one step count, so it takes that of the parameter which has come furthest.
            for key, value in max(known, key=lambda slots: float(slots.get("step", 0)), default={}).items():
                is_shared = key in ("step", "mu_product") or not isinstance(value, Tensor)
                self._optimizer.state[flat][key] = _copy(value) if is_shared else torch.zeros_like(flat)
        self._link()
        for parameter, slots in by_parameter.items():
            self._write_slots(parameter, slots)

    @contextlib.contextmanager
    def left_alone(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        """Undo a step for parameters that had no gradient."""
        if parameters:
            self._link()
        before = [(parameter, self._read(parameter).clone(), self._slots_of(parameter)) for parameter in parameters]
        yield
        for parameter, value, slots in before:
            with self._gathered([parameter], modifier_rank=0):
                parameter.data.copy_(value)
            self._write_slots(parameter, slots)
        if before:
            self._engine.optimizer.refresh_fp32_params()

    def _link(self) -> None:
        """Stages 1 and 2 map parameters to their slots just once, when only the first group has any."""
        if self._stage < 3:
            self._engine.optimizer._hp_optimizer_states_linked = False
            self._engine.optimizer._lazy_init_hp_params_optimizer_state()

    def _read(self, parameter: Tensor) -> Tensor:
        if self._stage < 3:
            return parameter.detach()
        with self._gathered([parameter]):
            return parameter.detach().to("cpu", copy=True)

    def _flat_slots(self, parameter: Tensor) -> tuple[Tensor, dict[str, Any]]:
        if self._stage == 3:
            zero = self._engine.optimizer
            index = zero.grad_position[zero.get_param_id(parameter)][0]
        else:
            index = next(index for index, group in enumerate(self._groups) if parameter in set(group))
        return self._flats[index], self._optimizer.state.get(self._flats[index], {})

    def _slots_of(self, parameter: Tensor) -> dict[str, Any]:
        flat, slots = self._flat_slots(parameter)
        return {
            key: self._fragments.safe_get_full_optimizer_state(parameter, key).cpu()
            if _is_like(value, flat)
            else _copy(value)
            for key, value in slots.items()
        }

    def _write_slots(self, parameter: Tensor, slots: dict[str, Any]) -> None:
        flat, own = self._flat_slots(parameter)
        for key in [key for key, value in own.items() if key in slots and _is_like(value, flat)]:
            values = slots[key].to(flat.device)
            if self._stage == 3:
                # DeepSpeed's setter for whole tensors fails where the ranks do not divide a parameter evenly.
                size, rank = parameter.ds_tensor.numel(), self._engine.global_rank  # type: ignore[attr-defined]
                part = values.flatten()[rank * size : (rank + 1) * size]
                self._fragments.safe_set_local_optimizer_state(
                    parameter, nn.functional.pad(part, (0, size - len(part))), key
                )
            else:
                self._fragments.safe_set_full_optimizer_state(parameter, values, key)


def _is_like(value: object, flat: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == flat.shape


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
