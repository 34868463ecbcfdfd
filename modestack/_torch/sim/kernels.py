"""sim's kernels: check CUDA's rules, then run the cpu kernel on host views."""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from modestack._torch import private_names
from modestack._torch.dynamo import skip_frame
from modestack._torch.sim import autocast, generator, memory, runtime, syncs
from modestack._torch.sim.memory import CPU, CPU_KERNEL, aten
from modestack._torch.trees import leaves

with private_names():
    from torch._C import (
        DispatchKey,
        _dispatch_get_all_op_names,
        _dispatch_has_kernel_for_dispatch_key,
        _should_allow_numbers_as_tensors,
    )

Op = Any  # An operator overload, such as aten.add.Tensor. torch's stubs lack most of its names.

_libraries: list[torch.library.Library] = []  # a library's kernels last only as long as it does
_cpu_generator_lock = threading.RLock()

# Besides 0-dim inputs, the arguments that CUDA takes from the cpu.
_MAY_BE_ON_CPU = {
    "aten::index": {"indices"},
    "aten::_index_put_impl_": {"indices"},
    "aten::_ctc_loss": {"input_lengths", "target_lengths"},
    "aten::_ctc_loss_backward": {"input_lengths", "target_lengths"},
    "aten::bernoulli_": {"p"},
}


class _HostCall:
    """One call's arguments on their way to the host, and its results on their way back."""

    def __init__(self, op: Op, arguments: list[tuple[torch.Argument, Any]]) -> None:
        self.op = op
        self.tensors = [t for _, value in arguments for t in leaves(value)]
        places = [t.device for t in self.tensors]
        places += [value for _, value in arguments if isinstance(value, torch.device)]
        self.device = memory.resolve(next((d for d in places if d.type == "sim"), None))
        self.originals: dict[int, Tensor] = {}  # by the id of the host view
        self.written: list[tuple[Tensor, Tensor]] = []

    def to_host(self, parameter: torch.Argument, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.to_host(parameter, item) for item in value]
        if isinstance(value, Tensor):
            return self._tensor_to_host(parameter, value)
        if isinstance(value, torch.device):
            return CPU
        if isinstance(value, torch.Generator) and not generator.is_sims(value):
            raise RuntimeError(
                f"Expected a 'sim' device type for generator but found '{value.device.type}'"
            )
        if parameter.name == "pin_memory" and value:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        was_wrapped = isinstance(value, Number) and isinstance(parameter.type, torch.TensorType)
        # C++ had wrapped this number in a tensor, and only some operators will do so again.
        if was_wrapped and not _should_allow_numbers_as_tensors(self.op._opname):
            return torch.tensor(value, dtype=torch.result_type(self.tensors[0], value))
        return value

    def _tensor_to_host(self, parameter: torch.Argument, tensor: Tensor) -> Tensor:
        is_written = parameter.alias_info is not None and parameter.alias_info.is_write
        if tensor.device == self.device:
            host = memory.on_host(tensor)
            self.originals[id(host)] = tensor
            if is_written:
                self.written.append((tensor, host))
            return host
        allowed = _MAY_BE_ON_CPU.get(self.op._schema.name, ())
        if tensor.is_cpu and not is_written and (tensor.dim() == 0 or parameter.name in allowed):
            return tensor.detach()
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{self.device} and {tensor.device}! (argument {parameter.name} of {self.op})"
        )

    def to_device(self, result: object) -> Any:
        if isinstance(result, list | tuple):
            return type(result)(map(self.to_device, result))
        if not isinstance(result, Tensor):
            return result
        original = self.originals.get(id(result))
        return memory.on_device(result, self.device) if original is None else original


def _run_on_host(op: Op, *args: Any, **kwargs: Any) -> Any:
    parameters = op._schema.arguments
    named = {p.name: p for p in parameters}
    arguments = [*zip(parameters, args, strict=False), *((named[k], v) for k, v in kwargs.items())]
    call = _HostCall(op, arguments)
    values = [call.to_host(*argument) for argument in arguments]
    given = any(isinstance(value, torch.Generator) for value in values)
    with _sampling_on(call.device, torch.Tag.nondeterministic_seeded in op.tags and not given):
        result = op(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
    for tensor, host in call.written:
        memory.follow(tensor, host)
    return call.to_device(result)


@contextmanager
def _sampling_on(device: torch.device, is_random: bool) -> Iterator[None]:
    """Gives the cpu generator the device's state for a call: not every op takes `generator=`."""
    if not is_random:
        yield
        return
    ours, cpu = runtime.default_generators[device.index], torch.default_generator
    with _cpu_generator_lock:
        saved = cpu.get_state()
        cpu.set_state(ours.get_state())
        try:
            yield
        finally:
            ours.set_state(cpu.get_state())
            ours.advance()
            cpu.set_state(saved)


def _rearrange(op: Op, *args: Any, **kwargs: Any) -> Any:
    """For an operator that reads no values: the cpu kernel can take the sim tensor itself."""
    return op.redispatch(CPU_KERNEL, *args, **kwargs)


def _copy(op: Op, target: Tensor, source: object, non_blocking: bool = False) -> Tensor:
    def host(value: Any) -> Any:
        is_ours = isinstance(value, Tensor) and value.device.type == "sim"
        return memory.on_host(value) if is_ours else value

    op.redispatch(CPU_KERNEL, host(target), host(source))
    return target


def _to_copy(op: Op, source: Tensor, **options: Any) -> Any:
    # Without blocking, torch would ask for pinned memory to copy into.
    return _rearrange(op, source, **{**options, "non_blocking": False})


def _histc(op: Op, values: Tensor, *args: Any, **kwargs: Any) -> Any:
    """CUDA counts integers too, as mixtures of experts rely on. The cpu's kernel does not."""
    if values.is_floating_point():
        return _run_on_host(op, values, *args, **kwargs)
    return _run_on_host(op, values.double(), *args, **kwargs).to(values.dtype)


def _clear(op: Op, tensor: Tensor) -> Tensor:
    return tensor.set_(torch.UntypedStorage(device=tensor.device))


def _zeros(op: Op, size: list[int], **options: Any) -> Tensor:
    return torch.zeros(size, **options)


def _nothing(op: Op, *args: Any) -> None:
    pass


def _pin(op: Op, tensor: Tensor, device: torch.device | None = None) -> Tensor:
    if not tensor.is_cpu:
        raise RuntimeError(f"cannot pin '{tensor.type()}' only dense CPU tensors can be pinned")
    copy = tensor.clone()
    vars(copy.untyped_storage())["pinned"] = True
    return copy


def _is_pinned(op: Op, tensor: Tensor, device: torch.device | None = None) -> bool:
    return "pinned" in vars(tensor.untyped_storage())


def _can_swap_data(op: Op, tensor: Tensor, other: Tensor) -> bool:
    """`x.data = y` moves between the cpu and CUDA, as `Module.to` needs. torch's list lacks sim."""
    if all(t.device.type in ("cpu", "sim") and t.layout == torch.strided for t in (tensor, other)):
        return True
    return bool(op._op_dk(DispatchKey.CompositeImplicitAutograd, tensor, other))


def _gates(input_gates: Tensor, hidden_gates: Tensor, *biases: Tensor | None) -> list[Tensor]:
    pairs = zip((input_gates, hidden_gates), (*biases, None, None), strict=False)
    return [gates if bias is None else gates + bias for gates, bias in pairs]


def _lstm_cell(
    op: Op, ig: Tensor, hg: Tensor, cell: Tensor, *biases: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    keep, forget, new, show = torch.add(*_gates(ig, hg, *biases)).chunk(4, 1)
    cell = forget.sigmoid() * cell + keep.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(
    op: Op, ig: Tensor, hg: Tensor, hidden: Tensor, *biases: Tensor | None
) -> tuple[Tensor, Tensor]:
    (reset, update, new), (h_reset, h_update, h_new) = (
        gates.chunk(3, 1) for gates in _gates(ig, hg, *biases)
    )
    new = (new + (reset + h_reset).sigmoid() * h_new).tanh()
    return new + (update + h_update).sigmoid() * (hidden - new), hidden.new_empty(0)


@skip_frame
def _kernel(body: Callable[..., Any], op: Op, /, *args: Any, **kwargs: Any) -> Any:
    checks_syncs = syncs.get_sync_debug_mode() and not memory.in_kernel()
    with memory.as_kernel():
        if checks_syncs:
            syncs.check(op, args, kwargs)
        return body(op, *args, **kwargs)


@skip_frame
def _composite(body: Callable[..., Any], op: Op, /, *args: Any) -> Any:
    """For a body that only calls other operators, which autograd must see."""
    with torch._C.DisableTorchFunction():
        return body(op, *args)


def _operators_with_kernels(key: str) -> Iterator[Op]:
    for name in _dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        if namespace in ("aten", "c10d") and _dispatch_has_kernel_for_dispatch_key(name, key):
            packet, _, overload = rest.partition(".")
            yield getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def register() -> None:
    # The fallback alone would do, but torch prefers its generic kernels, which take several calls.
    bodies: dict[Op, Callable[..., Any]] = {
        op: _rearrange if op.is_view or op.overloadpacket is aten.set_ else _run_on_host
        for op in _operators_with_kernels("CPU")
    }
    bodies |= {
        aten.convolution.default: _run_on_host,
        aten._convolution.default: _run_on_host,
        aten.convolution_backward.default: _run_on_host,
        aten.copy_.default: _copy,
        aten._to_copy.default: _to_copy,
        aten.histc.default: _histc,
        aten.set_.default: _clear,
        aten.is_set_to.default: _rearrange,
        aten._efficientzerotensor.default: _zeros,
        aten.record_stream.default: _nothing,
        aten._pin_memory.default: _pin,
    }
    table = [(op, "PrivateUse1", _kernel, body) for op, body in bodies.items()]
    table += [
        (aten._pin_memory.default, "CPU", _kernel, _pin),
        (aten.is_pinned.default, "CPU", _kernel, _is_pinned),
    ]
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        table += [
            (aten._has_compatible_shallow_copy_type.default, key, _composite, _can_swap_data),
            # torch's recurrent layers count on these two for any accelerator. The cpu has neither.
            (aten._thnn_fused_lstm_cell.default, key, _composite, _lstm_cell),
            (aten._thnn_fused_gru_cell.default, key, _composite, _gru_cell),
        ]

    libraries = {name: torch.library.Library(name, "IMPL") for name in ("aten", "c10d", "_")}
    _libraries.extend(libraries.values())
    libraries["_"].fallback(functools.partial(_kernel, _run_on_host), "PrivateUse1")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that we override c10d's kernels, as we mean to
        for op, key, wrapper, body in table:
            libraries[op.namespace].impl(op, functools.partial(wrapper, body, op), key)
    libraries["_"].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for op in _operators_with_kernels("AutocastCUDA"):
        libraries["aten"].impl(op, functools.partial(autocast.kernel, op), "AutocastPrivateUse1")
