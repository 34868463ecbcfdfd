"""The part of `CheckFinite` that checks gradients.

Backward passes no mode, so each autograd node gets a hook, which knows the call that made the node.
A NaN in backward is often harmless, because `where` or a mask drops it a step later. So a hook does
not raise where it finds one. It hands the blame to the next nodes along with the gradient, and the
error comes when the NaN leaves the hooked nodes, as it does on its way into a `.grad`.
"""

import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from modestack._torch.autograd import (
    current_backward,
    current_node,
    function_class,
    metadata_of,
    variable_of,
)
from modestack._torch.disable import no_torch_function
from modestack._torch.trees import leaves
from modestack.modes._flaws import Flaw, largest, worst
from modestack.modes._instances import instances

BACKWARD = "Backward"
"""How a message starts. The mode puts the function's name there, if it saw the call."""


class Source(NamedTuple):
    """The forward call that made a node."""

    description: str
    is_ignored: bool = False
    has_nan: bool = False


class _Blame(NamedTuple):
    flaw: Flaw
    story: str
    is_excused: bool
    may_be_scaled: bool = False


class GradientChecks:
    """What the hooks of one `CheckFinite`, and of its copies for recomputes, have in common."""

    def __init__(self) -> None:
        self.excused = 0
        """How many NaNs and infinities have been let through."""
        self.overflow: str | None = None
        """The latest of those that was taken for a loss scaler's overflow."""
        self.latest: str | None = None
        """The latest NaN that was handed on to another node."""
        self._has_sought_scaler = False

    def doubt(self, story: str) -> None:
        """A gradient that was let through for a loss scaler's sake has left the hooked nodes."""
        if self._has_sought_scaler:
            return
        self._has_sought_scaler = True
        if not any(scaler.is_enabled() for scaler in instances(torch.amp.GradScaler)):
            warnings.warn(
                f"{BACKWARD} made {story}. CheckFinite lets that pass, since a loss scaler makes "
                "float16 gradients overflow on purpose. Unless you use one, this is a fault.",
                RuntimeWarning,
                stacklevel=1,
            )

    def watch(self, nodes: Iterable[Node], source: Source, inf: bool) -> None:
        for node in nodes:
            # A leaf's node computes nothing, and may outlive the graph.
            if variable_of(node) is None and self not in (metadata := metadata_of(node)):
                metadata[self] = hook = _Hook(self, source, inf)
                node.register_hook(hook)

    def watches(self, node: Node) -> bool:
        return self in metadata_of(node)


class _Hook:
    """It holds no node, since a cycle through one would keep the graph's tensors alive."""

    def __init__(self, checks: GradientChecks, source: Source, inf: bool) -> None:
        self._checks = checks
        self._source = source
        self._raises_for = Flaw.INF if inf else Flaw.NAN
        self._excused_before = checks.excused
        self._received: list[tuple[int, _Blame]] = []

    def __call__(self, made: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> None:
        received, self._received = self._received, []
        flaws = [worst(gradient, all_shards=True) for gradient in made]
        if not any(flaws) or (node := current_node()) is None:
            return
        # A pass that ended in an error may have left some behind.
        blames = [blame for number, blame in received if number == current_backward()]
        blame = self._blame(node, max(flaws), blames, made, given)
        if blame is None:
            return
        for flaw, (following, _) in zip(flaws, node.next_functions, strict=False):
            if not flaw or following is None:
                continue
            if (hook := metadata_of(following).get(self._checks)) is not None:
                hook._received.append((current_backward(), blame._replace(flaw=flaw)))
            elif flaw >= self._raises_for and not blame.is_excused:
                raise FloatingPointError(f"{BACKWARD} made {blame.story}")
            elif flaw >= self._raises_for and blame.may_be_scaled:
                self._checks.doubt(blame.story)
        if blame.flaw >= self._raises_for and not blame.is_excused:
            self._checks.latest = blame.story

    def _blame(
        self, node: Node, flaw: Flaw, blames: list[_Blame], made: object, given: object
    ) -> _Blame | None:
        """Who is to blame for `flaw` in this node's results. None if it is nobody that we check."""
        incoming = worst(given)
        earlier = max(blames, key=lambda b: (not b.is_excused, b.flaw), default=None)
        if earlier is not None and earlier.flaw >= flaw:
            return earlier
        if earlier is None and incoming >= flaw:
            return None
        source, checks = self._source, self._checks
        place = f"in the backward of {source.description}"
        if earlier is not None:
            story = f"NaN from an infinity, {place}. Before that it made {earlier.story}"
        elif incoming:
            story = f"NaN from an infinite gradient, {place}"
        elif source.has_nan:
            story = f"{flaw.word} {place}, whose result held a NaN that came from its inputs"
            story += ". A Trace of the forward shows where that came in"
        else:
            story = f"{flaw.word} from finite inputs, {place}"

        if earlier is not None:
            may_be_scaled = earlier.may_be_scaled and not source.is_ignored
            return _Blame(flaw, story, earlier.is_excused or source.is_ignored, may_be_scaled)
        if may_be_scaled := _may_be_scaled(made, given):
            checks.overflow = story
        elif not source.is_ignored:
            # Blame does not pass through nodes without a hook, or out of a reentrant checkpoint.
            has_gap = bool(incoming) or function_class(node) is not None
            return _Blame(flaw, story, has_gap and checks.excused > self._excused_before)
        checks.excused += 1
        return _Blame(flaw, story, True, may_be_scaled and not source.is_ignored)


def _may_be_scaled(made: object, given: object) -> bool:
    """A loss scaler raises its scale until float16 gradients overflow, and skips that step.

    We may never see the scaler. Its gradients are large, though, and unscaled ones seldom exceed 1.
    """
    with no_torch_function():
        is_half = any(tensor.dtype == torch.float16 for tensor in leaves((made, given)))
    return is_half and largest(given) > 1
