"""Listing a run's calls by address, and finding where two runs part."""

import contextlib
import itertools
import sys
import warnings
from collections.abc import Hashable, Iterator
from typing import Any, Self

import torch
from torch import Tensor
from typing_extensions import override

import modestack as ms
from modestack._patterns import matcher
from modestack._torch.disable import no_torch_dispatch, no_torch_function
from modestack._torch.dynamo import break_graph, is_dynamo_compiling
from modestack._torch.function_modes import in_backward
from modestack._torch.has_values import has_values
from modestack._torch.reading import no_transforms, unwrapped
from modestack._torch.subclasses import is_dtensor, is_wrapper
from modestack._torch.trees import leaves
from modestack.modes import _summaries, _trace_rows, _trace_table
from modestack.modes._addresses import Addresses, Patterns, as_patterns, nearest
from modestack.modes._at_exit import print_at_exit
from modestack.modes._results import ALLOCATING, fill_fresh, given_by, mapped
from modestack.modes._summaries import Pending
from modestack.modes._trace_rows import Difference, Row, RowMaker

_ROWS = 100_000


class Trace(ms.Mode):
    """Lists each call that gives a tensor: its address, shape, dtype, site and range of values.

    It keeps a detached copy of each result whose address matches `keep`, a pattern or several.
    `trace[address]` is the latest. It changes no result, does not wait for an accelerator, and
    stops listing after 100,000 rows. It prints as a table, and a pickle of it loads on any device.
    """

    def __init__(self, keep: Patterns = ()) -> None:
        self._keep = as_patterns(keep, "keep")
        self._rows: list[Row] = []
        self._dropped = 0
        self._kept: dict[str, list[Any]] = {}
        self._prepare()
        print_at_exit(Trace)

    def _prepare(self) -> None:
        self._keeps = matcher(self._keep)
        self._addresses = Addresses()
        self._maker = RowMaker()

    @override
    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_rows": self._read()}
        with no_torch_function():
            state["_kept"] = mapped(self._kept, _on_cpu)
        del state["_keeps"], state["_addresses"], state["_maker"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare()

    @override
    def __enter__(self) -> Self:
        self._addresses.restart()
        self._maker.forget()
        return super().__enter__()

    @override
    def cache_key(self) -> Hashable:
        return ()  # What it has seen changes no result.

    @override
    def for_recompute(self) -> None:
        """The forward has listed these calls."""

    @override
    def fallback(self, call: ms.Call) -> Any:
        if is_dynamo_compiling():
            break_graph()
        result = call.proceed()
        # Not every library's checkpoint asks `for_recompute`, but each recomputes during backward.
        if (given := given_by(call, result)) is None or in_backward():
            return result
        address = sys.intern(self._addresses.next(call))
        tensors = [given] if isinstance(given, Tensor) else leaves(given)
        with no_torch_function():
            if "empty" in address and call.func in ALLOCATING:
                fill_fresh(result, 0)  # Otherwise no two runs would agree.
            if self._dropped or len(self._rows) + len(tensors) > _ROWS:
                self._dropped += len(tensors)
            else:
                site = sys.intern(call.site)
                for tensor in tensors:
                    self._rows.append(self._maker.row(call, address, site, tensor))
            if self._keep and self._keeps(address):
                with no_transforms():
                    self._kept.setdefault(address, []).append(mapped(given, _copy))
        return result

    def _read(self) -> list[Row]:
        """The rows so far, with their summaries brought from the devices."""
        rows = self._rows.copy()
        slots = {i: row.summary for i, row in enumerate(rows) if isinstance(row.summary, Pending)}
        for index, summary in zip(slots, _summaries.read(list(slots.values())), strict=True):
            rows[index] = rows[index]._replace(summary=summary)
        return rows

    def __getitem__(self, address: str) -> Any:
        """The latest result at `address`: a tensor, or for a call that gives several, all."""
        return self.history(address)[-1]

    def history(self, address: str) -> list[Any]:
        """All the results at `address`, oldest first. Raises `KeyError` if none was kept."""
        if not isinstance(address, str):
            raise TypeError(f"an address is a string such as 'fc:linear[0]', not {address!r}")
        if address in self._kept:
            return self._kept[address].copy()
        if address in self:
            raise KeyError(f"{address!r} came up, but was not kept: pass keep={address!r}")
        known = [*self._kept, *(row.address for row in self._rows)]
        raise KeyError(f"{address!r} never came up.{nearest(address, known)}")

    def __contains__(self, address: object) -> bool:
        """Whether a call had this address, be it kept or not."""
        return address in self._kept or any(row.address == address for row in self._rows)

    def __iter__(self) -> Iterator[str]:
        """Each address once, in the order in which they first came up."""
        return iter(dict.fromkeys([*(row.address for row in self._rows), *self._kept]))

    def first_difference(
        self, other: "Trace", rtol: float | None = None, atol: float | None = None
    ) -> Difference | None:
        """The first call where this run and `other` part, with `address` and `site`, or None.

        Runs part at another call, another shape, or other values. Floats differ if
        `rms(ours - theirs) > atol + rtol * rms(theirs)`, where the left side is an estimate, or if
        their minima or maxima are that far apart. Integers must be equal. With no tolerance given,
        `rtol` is 1e-5, `atol` is 1e-8, and dtypes must be equal too.
        """
        if not isinstance(other, Trace):
            raise TypeError(f"first_difference takes a Trace, not a {type(other).__name__}")
        dtypes = rtol is None and atol is None
        rtol, atol = 1e-5 if rtol is None else rtol, 1e-8 if atol is None else atol
        if not (rtol >= 0 and atol >= 0):
            raise ValueError(f"a tolerance must be 0 or more, but rtol={rtol} and atol={atol}")
        # To checkpoint a model, transformers adds a `requires_grad_`, which changes no value.
        ours, theirs = (
            [row for row in trace._read() if ":requires_grad[" not in row.address]
            for trace in (self, other)
        )
        unread: list[str] = []
        found = None
        for index, (a, b) in enumerate(itertools.zip_longest(ours, theirs)):
            if a is not None and b is not None:
                reason = _trace_rows.contrast(a, b, rtol, atol, dtypes)
            elif (self if a is None else other)._dropped:
                break
            else:
                reason = f"only {'the other' if a is None else 'this'} run gets this far"
            if reason is not None:
                found = _difference(theirs if a is None else ours, index, reason)
                break
            if not _trace_rows.can_compare(a, b):
                unread.append(a.address)
        if not ours and not theirs:
            warnings.warn(
                "Neither Trace has seen a call, so nothing was compared. A block covers only its "
                "own thread, and an attached Trace only the chosen modules that run.",
                stacklevel=2,
            )
        if unread:
            warnings.warn(
                f"The values of {len(unread)} results were not compared, the first at {unread[0]}: "
                "the two runs hold different shards of them, or one has no values.",
                stacklevel=2,
            )
        if found is None and (self._dropped or other._dropped):
            warnings.warn(
                f"The runs agree as far as they are listed, but a Trace stops at {_ROWS:,} rows. "
                "Use a new one for each step.",
                stacklevel=2,
            )
        return found

    @override
    def __repr__(self) -> str:
        return f"Trace(keep={list(self._keep)})" if self._keep else "Trace()"

    @override
    def __str__(self) -> str:
        return _trace_table.as_text(self._read(), self._dropped)

    def _repr_html_(self) -> str:
        return _trace_table.as_html(self._read(), self._dropped)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def _difference(rows: list[Row], index: int, reason: str) -> Difference:
    address = rows[index].address
    # The rows of one call lie together.
    calls = itertools.groupby(row.address for row in rows[: index + 1])
    run = sum(earlier == address for earlier, _ in calls) - 1
    return Difference(address, rows[index].site, reason, run)


def _copy(tensor: Tensor) -> Tensor:
    """A later call may write into the result, and its graph would keep every activation."""
    tensor = unwrapped(tensor)
    if torch.nn.parameter.is_lazy(tensor) or not (tensor.is_meta or has_values(tensor)):
        return tensor  # A tracer would put the copy in its graph.
    hidden = contextlib.nullcontext if is_wrapper(tensor) else no_torch_dispatch
    # A copy made in inference mode could not be patched into a run that trains.
    with torch.inference_mode(False), hidden(), contextlib.suppress(NotImplementedError):
        return tensor.detach().clone()
    return tensor  # Torch cannot copy a uint4 and the like.


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta or is_dtensor(tensor) else tensor.cpu()
