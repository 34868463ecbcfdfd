"""From a model on the meta device to one that works."""

import contextlib
import copy
import math
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

import modestack as ms
from modestack._torch.subclasses import is_dtensor
from modestack._torch.tensor_state import keep_hooks
from modestack.modes._instances import instances
from modestack.modes._meta_init import fills_its_storage, parameter_like

_NOT_ACCELERATORS = ("cpu", "meta")


@dataclass
class _Tie:
    """One parameter or buffer, and every place in the model that holds it."""

    tensor: Tensor
    places: dict[str, tuple[nn.Module, str]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return next(iter(self.places))

    def held(self) -> list[Tensor]:
        return [getattr(module, attribute) for module, attribute in self.places.values()]

    def assign(self, tensor: Tensor) -> None:
        for module, attribute in self.places.values():
            setattr(module, attribute, tensor)


def materialize(
    model: nn.Module,
    state_dict: Mapping[str, object] | None = None,
    *,
    device: torch.device | str | int | None = None,
) -> list[str]:
    """Gives a model's meta tensors real memory, in place, and the values in `state_dict`.

    Ties, dtypes and real buffers are kept. A tensor of `state_dict` that needs no conversion is
    used as it is, not copied. Without `device`, the model goes to the accelerator that the default,
    the model or `state_dict` is on, or else to the cpu.

    Returns the names of the tensors that are left without values. They are filled with NaN, and a
    warning names those that `state_dict` lacks.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"materialize takes an nn.Module, not a {type(model).__name__}")
    if not isinstance(state_dict, Mapping | None):
        raise TypeError(f"state_dict must be a dict of tensors, not a {type(state_dict).__name__}")
    default = ms.get_default_device()
    with ms.suspend_all(), torch.no_grad():
        # An empty tensor turns "cuda" into "cuda:0", which is what other tensors report.
        wanted = None if device is None else torch.empty(0, device=device).device
        if wanted is not None and wanted.type == "meta":
            raise ValueError("materialize needs a device with real memory, not meta")
        ties = _ties(model)
        try:
            loaded, faults = _load(model, state_dict, ties) if state_dict is not None else ({}, [])
            values = [loaded.get(tie.name, tie.tensor) for tie in ties]
            devices = [default, *(tie.tensor.device for tie in ties), *(v.device for v in values)]
            home = next((d for d in devices if d.type not in _NOT_ACCELERATORS), "cpu")
            views = _views(ties, loaded)
            made = _make_real(ties, values, views, wanted, torch.empty(0, device=home).device)
            faults += _load_views(ties, made, views, loaded)
            unfilled = [
                tie
                for index, (tie, value) in enumerate(zip(ties, values, strict=True))
                if value.is_meta and values[views.get(index, index)].is_meta and not is_lazy(value)
            ]
            # With no state dict the caller means to initialise parameters, but may forget buffers.
            if names := [
                tie.name
                for tie in unfilled
                if state_dict is not None or not isinstance(tie.tensor, nn.Parameter)
            ]:
                faults.insert(0, f"These have no values, so initialise them: {', '.join(names)}.")
            if names := _attributes_on_meta(model):
                faults.append(f"These plain attributes stay on meta: {', '.join(names)}.")
            if faults:
                warnings.warn("\n".join(faults), stacklevel=2)
        finally:
            for tie in ties:
                tie.assign(tie.tensor)
        for tie, data in zip(ties, made, strict=True):
            tie.assign(_holding(tie.tensor, data))
    _warn_of_optimizers([tie for tie in ties if tie.held()[0] is not tie.tensor])
    return [tie.name for tie in unfilled]


def _attributes_on_meta(model: nn.Module) -> list[str]:
    """Pruning and the old `weight_norm` compute `weight` again at each run, so it is left out."""
    return [
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor) and value.is_meta and not isinstance(value, nn.Parameter)
        if not hasattr(module, f"{name}_orig") and not hasattr(module, f"{name}_v")
    ]


def _warn_of_optimizers(replaced: list[_Tie]) -> None:
    """An optimizer that holds a parameter which we had to replace would silently not train it."""
    names = {id(tie.tensor): tie.name for tie in replaced if isinstance(tie.tensor, nn.Parameter)}
    optimizers = instances(torch.optim.Optimizer) if names else []
    groups = [group for each in optimizers for group in vars(each).get("param_groups", ())]
    if lost := [names[id(p)] for group in groups for p in group["params"] if id(p) in names]:
        warnings.warn(
            f"These are new parameters now, and an optimizer holds the old: {', '.join(lost)}. "
            "Make the optimizer after materialize.",
            stacklevel=3,
        )


def _ties(model: nn.Module) -> list[_Tie]:
    ties: dict[int, _Tie] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for named in (module.named_parameters, module.named_buffers):
            for name, tensor in named(prefix, recurse=False, remove_duplicate=False):
                tie = ties.setdefault(id(tensor), _Tie(tensor))
                tie.places[name] = module, name.rpartition(".")[2]
    return list(ties.values())


def _load(
    model: nn.Module, state_dict: Mapping[str, object], ties: list[_Tie]
) -> tuple[dict[str, Tensor], list[str]]:
    """The value for each tie that `state_dict` has, by name, and what does not fit the model.

    Torch does the loading, since a module may rename keys in a hook, or have extra state.
    """
    ours = OrderedDict(state_dict)
    sharded = {name: tie.tensor for tie in ties if is_dtensor(tie.tensor) for name in tie.places}
    # With `assign`, torch writes into the metadata, and sets `requires_grad` on what it is given.
    for key, value in state_dict.items():
        if isinstance(value, Tensor) and not is_lazy(value):
            cannot_train = value.is_inference() and not torch.is_inference_mode_enabled()
            value = value.clone() if cannot_train else value.detach()
            ours[key] = _shard_like(sharded[key], value) if key in sharded else value
    vars(ours).update(_metadata=copy.deepcopy(getattr(state_dict, "_metadata", None)))
    swapping = torch.__future__.get_swap_module_params_on_conversion()
    try:
        torch.__future__.set_swap_module_params_on_conversion(False)  # It could not be undone.
        missing, unexpected = model.load_state_dict(ours, strict=False, assign=True)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swapping)

    loaded, faults, kept = {}, [], []
    for tie in ties:
        values = [value for value in tie.held() if value is not tie.tensor and not value.is_meta]
        if values:
            loaded[tie.name] = last = values[-1]
            if not all(_same(value, last) for value in values[:-1]):
                tied = " and ".join(tie.places)
                faults.append(f"{tied} are tied, but their values differ. The last was loaded.")
        elif not tie.tensor.is_meta and tie.name in missing:
            kept.append(tie.name)
    if kept:
        faults.append(f"These are not in the state dict, and keep their values: {', '.join(kept)}.")
    if unexpected:
        faults.append(f"The model has no place for these keys: {', '.join(unexpected)}.")
    return loaded, faults


def _shard_like(dtensor: Any, value: Tensor) -> Tensor:
    """Each rank has the whole of a plain value, so it takes its part and nothing is sent."""
    from torch.distributed.tensor import distribute_tensor

    if is_dtensor(value):
        return value
    return distribute_tensor(value, dtensor.device_mesh, dtensor.placements, src_data_rank=None)


def _same(a: Tensor, b: Tensor) -> bool:
    start = _start(a)
    return (start is not None and start == _start(b)) or torch.equal(a, b.to(a))


def _start(tensor: Tensor) -> tuple[torch.device, int] | None:
    """Where a tensor's memory begins, if it has memory of its own. A DTensor, for one, has none."""
    address = tensor.data_ptr() if tensor.layout == torch.strided else 0
    return (tensor.device, address) if address else None


def _views(ties: list[_Tie], loaded: dict[str, Tensor]) -> dict[int, int]:
    """For each tie that is a view of another, as `nn.Parameter(weight.T)` is, the other's index."""
    sharing: dict[tuple[torch.UntypedStorage, torch.dtype], list[int]] = {}
    for index, tie in enumerate(ties):
        data = tie.tensor.data
        if type(data) is Tensor and data.is_meta and data.layout == torch.strided and data.numel():
            sharing.setdefault((data.untyped_storage(), data.dtype), []).append(index)
    views = {}
    for indices in sharing.values():
        whole = [index for index in indices if fills_its_storage(ties[index].tensor)]
        if whole:
            base = next((index for index in whole if ties[index].name in loaded), whole[0])
            views.update({index: base for index in indices if index != base})
    return views


def _load_views(
    ties: list[_Tie], made: list[Tensor], views: dict[int, int], loaded: dict[str, Tensor]
) -> list[str]:
    """Puts the views into `made`, and returns what does not fit."""
    faults = []
    for index, base in views.items():
        like, name, base_name = ties[index].tensor, ties[index].name, ties[base].name
        offset = made[base].storage_offset() + like.storage_offset()
        made[index] = made[base].as_strided(like.shape, like.stride(), offset).data
        if name in loaded and base_name not in loaded:
            made[index].copy_(loaded[name])
        elif name in loaded and not torch.equal(made[index], loaded[name].to(made[index])):
            faults.append(f"{base_name} and {name} share memory, but differ. The first was loaded.")
    return faults


def _make_real(
    ties: list[_Tie],
    values: list[Tensor],
    views: dict[int, int],
    wanted: torch.device | None,
    home: torch.device,
) -> list[Tensor]:
    """Each of `values` with real memory, and with the dtype and strides that the model gave it."""
    made, taken = [], set()
    for index, (tie, value) in enumerate(zip(ties, values, strict=True)):
        like, data = tie.tensor.data, value.data
        if index in views:
            made.append(like)  # `_load_views` replaces it.
            continue
        device = wanted or (home if data.device.type in _NOT_ACCELERATORS else data.device)
        if data.is_meta:
            data = torch.empty_like(like, device=device)
            data.fill_(math.nan if data.is_floating_point() or data.is_complex() else 0)
        elif value is tie.tensor:
            data = data.to(device)
        # Two keys may share memory where the model has no tie, and must not come to have one.
        elif data.device != device or _layout(data) != _layout(like) or _start(data) in taken:
            data = torch.empty_like(like, device=device).copy_(data)
        if (start := _start(data)) is not None:
            taken.add(start)
        made.append(data)
    return made


def _layout(tensor: Tensor) -> tuple[object, ...]:
    strides = tensor.stride() if tensor.layout == torch.strided else tensor.layout
    placements = getattr(tensor, "placements", None)
    return type(tensor), tensor.dtype, strides, placements


def _holding(tensor: Tensor, data: Tensor) -> Tensor:
    """`tensor` with `data` in it. An optimizer may already hold a parameter, so that is reused."""
    if not isinstance(tensor, nn.Parameter) and not is_lazy(tensor):
        if _start(data) is not None and _start(data) == _start(tensor):
            return tensor
        vars(data).update({**vars(tensor), **vars(data)})
        return data.requires_grad_(tensor.requires_grad)
    if is_lazy(tensor):
        lazy: Callable[..., Tensor] = type(tensor)  # Torch's stub has the wrong arguments.
        return lazy(tensor.requires_grad, data.device, data.dtype)
    parameter = parameter_like(tensor, data)
    with contextlib.suppress(RuntimeError):  # Torch refuses if it has a view or a weak reference.
        torch.utils.swap_tensors(tensor, parameter)
        keep_hooks(tensor)
        return tensor
    return parameter
