"""What a fingerprint tells apart, and the reason that `last_miss` gives."""

import collections
import dataclasses
import functools
import pathlib
import pickle
import random
import weakref
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.overrides import BaseTorchFunctionMode

import modestack as ms

Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass
class Batch:
    x: object


@dataclasses.dataclass(frozen=True)
class FrozenBatch:
    x: object


class ByName:
    def __init__(self, x):
        self.x = x

    def __eq__(self, other):
        return isinstance(other, ByName)

    def __hash__(self):
        return 0


def counter():
    return ms.cache_by_layout(lambda *args, **kwargs: object())


def miss(before, after):
    """Why a call with `after()` misses, given that a second with `before()` hits."""
    cached = counter()
    assert cached(*before()) is cached(*before()) is not cached(*after())
    assert ms.fingerprint(*before()) != ms.fingerprint(*after())
    return cached.last_miss()


def square():
    return torch.randn(2, 2, dtype=torch.complex64)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda t: torch.nn.Parameter(t, False), "type Tensor → Parameter"),
        (lambda t: t[:1], "shape (2, 2) → (1, 2)"),
        (lambda t: t.t(), "stride (2, 1) → (1, 2)"),
        (lambda t: t.repeat(2, 1)[2:], "offset 0 → 4"),
        (lambda t: t.to(torch.complex128), "dtype torch.complex64 → torch.complex128"),
        (lambda t: t.to("meta"), "device cpu → meta"),
        (lambda t: t.conj(), "conj False → True"),
        (lambda t: t._neg_view(), "neg False → True"),
        (lambda t: t.requires_grad_(), "requires_grad False → True"),
    ],
)
def test_each_field_of_a_tensor_alone_misses(change, reason):
    assert miss(lambda: [square()], lambda: [change(square())]) == f"argument 0: {reason}"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_layouts_that_have_no_strides_are_told_apart():
    def nested(*lengths):
        return torch.nested.nested_tensor([torch.ones(n) for n in lengths])

    def jagged(*lengths):
        return torch.nested.nested_tensor([torch.ones(n) for n in lengths], layout=torch.jagged)

    eye = torch.eye(2)
    makers = [eye.clone, eye.to_sparse, eye.to_sparse_csr, eye.to_sparse_csc, (eye + 1).to_sparse]
    makers += [lambda: nested(1, 2), lambda: nested(2, 1), lambda: jagged(1, 2), lambda: jagged(3)]
    first, second = ([ms.fingerprint(make()) for make in makers] for _ in range(2))
    assert first == second and len(set(first)) == len(makers)


def test_which_arguments_are_one_tensor_counts():
    x = square()
    reason = miss(lambda: [square(), [square()]], lambda: [x, [x]])
    assert reason == "argument 1[0]: same as tensor None → 0"


CONTAINERS = {
    "list": (lambda t: [1, (t,)], "argument 0[1][0]"),
    "dict": (lambda t: {"a": {"b": t}}, "argument 0['a']['b']"),
    "namedtuple": (lambda t: Pair(1, t), "argument 0[1]"),
    "deque": (lambda t: collections.deque([t]), "argument 0[0]"),
    "dataclass": (Batch, "argument 0.x"),
    "frozen dataclass": (FrozenBatch, "argument 0.x"),
    "hashable object": (ByName, "argument 0.x"),
    "partial": (lambda t: functools.partial(torch.add, t), "argument 0.args[0]"),
    "method": (lambda t: t.add, "argument 0.self"),
    "set": (lambda t: {t}, "argument 0[0]"),
    "dict key": (lambda t: {t: 1}, "argument 0"),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_tensors_count_at_any_depth_and_are_not_held(name):
    wrap, path = CONTAINERS[name]
    assert miss(lambda: [wrap(square())], lambda: [wrap(square().t())]).startswith(f"{path}: ")
    t = square()
    alive, key = weakref.ref(t), ms.fingerprint(wrap(t))
    del t
    assert alive() is None and key == ms.fingerprint(wrap(square()))


def test_other_arguments_count_by_type_and_value():
    def values():
        return [
            *(1, 1.0, True, 1 + 0j, "1", b"1", None, 0.0, -0.0, float("nan"), -1, -2),
            *([1], (1,), {1}, frozenset({1}), {True}, {1: 1}, {True: 1}, torch.Size([1])),
            *({"a": 1, "b": 2}, {"b": 2, "a": 1}, slice(1), slice(2), range(1), ...),
            *(np.float32(1), np.float64(1), np.float64(0), np.float64(-0.0), pathlib.Path("a")),
            *(torch.float32, torch.device("cpu"), torch.add, torch.ops.aten.add, int, square),
            *(Shard(0), Shard(1), torch.nn.functional.relu, torch.Tensor.add),
            *(torch.default_generator, dist.ReduceOp.SUM, dist.ReduceOp.MAX),
        ]

    first, second = ([ms.fingerprint(v) for v in values()] for _ in range(2))
    assert first == second and len(set(first)) == len(first)
    assert ms.fingerprint(1) != ms.fingerprint(a=1) != ms.fingerprint(b=1)


def test_an_object_counts_by_identity_and_by_what_it_holds_now():
    cached, model = counter(), torch.nn.Linear(2, 2)
    assert cached(model) is cached(model) is not cached(torch.nn.Linear(2, 2))
    cached(model.eval())
    assert cached.last_miss() == "argument 0.training: True → False"
    weight = weakref.ref(model.weight)
    del model
    assert weight() is None


def test_tensors_of_one_layout_in_a_set_are_counted():
    assert miss(lambda: [{square()}], lambda: [{square(), square()}]) == "argument 0: length 1 → 2"


class Options:
    def __init__(self):
        self.name, self.tiles = "conv", [8]

    def __eq__(self, other):
        return vars(self) == vars(other)

    def __hash__(self):
        return hash(self.name)


@pytest.mark.parametrize("passed", [lambda value: value, weakref.ref])
def test_a_value_that_changes_and_keeps_its_hash_misses(passed):
    cached, options, equal = counter(), Options(), Options()
    before = cached(passed(options))
    options.tiles[0] = 16
    assert cached(passed(options)) is not before
    assert cached(passed(equal)) is before


DOUBLINGS = {
    "list": lambda a: [a, a],
    "dict": lambda a: {"left": a, "right": a},
    "dataclass": lambda a: Batch((a, a)),
    "partial": lambda a: functools.partial(max, a, a),
    "hashable object": lambda a: ByName([a, a]),
}


@pytest.mark.timeout(60)  # there are 2**40 paths to the leaf, so following them never ends
@pytest.mark.parametrize("name", DOUBLINGS)
@pytest.mark.parametrize("leaf", [lambda n: -n, lambda n: torch.ones(n)], ids=["int", "tensor"])
def test_shared_structure_is_keyed_compared_and_shown_once(name, leaf):
    def build(n):
        value = functools.reduce(lambda a, _: DOUBLINGS[name](a), range(40), leaf(n))
        return [value, leaf(n)]

    assert miss(lambda: [build(1)], lambda: [build(2)]).startswith("argument 0[")
    key = ms.fingerprint(build(1))
    assert len(repr(key)) < 100_000
    if name == "list":
        assert {key: "found"}[pickle.loads(pickle.dumps(key))] == "found"


def test_which_containers_are_one_object_does_not_count():
    def unshared(value):
        return type(value)(map(unshared, value)) if isinstance(value, list | tuple) else value

    choose = random.Random(0)
    for _ in range(100):
        pool = [1, torch.ones(1), torch.ones(1), torch.nn.ReLU()]
        for _ in range(6):
            pool.append(choose.choice([list, tuple])(choose.choices(pool, k=3)))
        assert ms.fingerprint(pool) == ms.fingerprint(unshared(pool))


def looped():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((1, np.ones(2)), {}, r"argument 1 cannot .* ndarray"),
        ((), {"k": [{"a": bytearray()}]}, r"argument k\[0\]\['a'\] cannot .* bytearray"),
        ((looped(),), {}, "contains itself"),
    ],
)
def test_an_argument_that_cannot_be_keyed_is_named(args, kwargs, message):
    cached = counter()
    with pytest.raises(TypeError, match=message):
        cached(*args, **kwargs)
    assert cached.cache_info() == (0, 0, 128, 0)


@contextmanager
def double_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("outer", "inner", "reason"),
    [
        (nullcontext, lambda: ms.device("meta"), "default device: cpu → meta"),
        (nullcontext, lambda: torch.device("meta"), "default device: cpu → meta"),
        (nullcontext, double_by_default, "default dtype: torch.float32 → torch.float64"),
        (nullcontext, torch.no_grad, "grad mode: True → False"),
        (torch.no_grad, torch.inference_mode, "inference mode: False → True"),
        (nullcontext, lambda: torch.autocast("cpu"), "autocast: off → cpu torch.bfloat16"),
        (
            lambda: torch.autocast("cpu"),
            lambda: torch.autocast("cpu", torch.float16),
            "autocast: cpu torch.bfloat16 → cpu torch.float16",
        ),
        (nullcontext, implicit_replication, "implicit replication: False → True"),
        (nullcontext, BaseTorchFunctionMode, "modes: [] → [BaseTorchFunctionMode"),
        (nullcontext, FakeTensorMode, "modes: [] → [FakeTensorMode"),
        (nullcontext, lambda: ms.distributed.auto_wait(), "modes: [] → [AutoWait"),
    ],
)
def test_each_part_of_the_surroundings_alone_misses(outer, inner, reason):
    cached = counter()
    with outer():
        before = cached()
        with inner():
            assert cached() is cached() is not before
        assert cached() is before
    assert cached.last_miss().startswith(reason)


def test_no_mode_sees_a_fingerprint_being_taken():
    x = square()
    with ms.modes.Record(), Refusing():
        text = repr(ms.fingerprint(x, flag=True))
    for part in ("shape=(2, 2)", "complex64", "argument flag: True", "Record", "Refusing"):
        assert part in text


class Refusing(ms.Mode):
    def fallback(self, call):
        raise AssertionError(call.func)


@pytest.mark.ranks(2)
def test_each_field_of_a_dtensor_alone_misses(ms_mesh):
    kind = ms_mesh.device_type

    def on(mesh, placement):
        local = torch.randn(2, 2, device=kind)
        return lambda: [DTensor.from_local(local, mesh, [placement], shape=(4, 4), stride=(4, 1))]

    rows = on(ms_mesh, Shard(0))
    assert miss(rows, on(ms_mesh, Shard(1))) == "argument 0: placements Shard(0) → Shard(1)"
    assert "placements" in miss(on(ms_mesh, Partial("sum")), on(ms_mesh, Partial("max")))
    assert "placements" in miss(on(ms_mesh, Partial()), on(ms_mesh, Replicate()))
    named = DeviceMesh(kind, [0, 1], mesh_dim_names=("other",))
    assert miss(rows, on(named, Shard(0))).startswith("argument 0: mesh ")
    first, second = (DeviceMesh.from_group(dist.new_group(), kind) for _ in range(2))
    assert first == second
    assert "process group" in miss(on(first, Shard(0)), on(second, Shard(0)))
    if dist.get_rank() == 1:  # alone, so it sends nothing
        assert "coordinate=" in repr(key := ms.fingerprint(*rows()))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ms_mesh, "get_coordinate", lambda: (0,))
            assert ms.fingerprint(*rows()) != key


@pytest.mark.ranks(2)
def test_a_rank_outside_the_mesh_has_a_fingerprint(ms_mesh):
    mesh = DeviceMesh(ms_mesh.device_type, [0])
    with ms.distributed.on_mesh(ms_mesh):
        assert ms.fingerprint(mesh) == ms.fingerprint(mesh) != ms.fingerprint(ms_mesh)
