"""What of a mode, and of all that it holds, counts in a fingerprint."""

import gc
import logging
import weakref

import numpy as np
import pytest
import torch
from torch.overrides import BaseTorchFunctionMode

import modestack as ms


class Scale(ms.Mode):
    def __init__(self, factor):
        self.factor = factor


class StatedScale(Scale):
    def cache_key(self):
        return self.factor


class PlainScale(BaseTorchFunctionMode):
    def __init__(self, factor):
        self.factor = factor


def under(*modes):
    with ms.use(*modes):
        return ms.fingerprint()


def test_modes_count_in_order_and_by_their_cache_key():
    a, b = StatedScale(1), StatedScale(2)
    assert under(a, b) == under(StatedScale(1), StatedScale(2))
    assert len({under(a, b), under(b, a), under(a), under(a, a), under(StatedScale(1.0))}) == 5
    with a, ms.suspend(a):
        suspended = ms.fingerprint()
    assert suspended == ms.fingerprint()


@pytest.mark.parametrize("kind", [Scale, PlainScale])
def test_a_mode_with_no_cache_key_hits_only_while_it_is_unchanged(kind):
    mode = kind({"by": [2]})
    before = under(mode)
    assert under(mode) == before != under(kind({"by": [2]}))
    mode.factor["by"][0] = 3
    assert under(mode) != before


def test_a_mode_may_keep_its_settings_on_its_class_or_in_a_closure():
    factor = 1

    class Hidden(ms.Mode):
        offset = 0

        def fallback(self, call):
            return call.proceed() * factor + self.offset

    mode = Hidden()
    keys = [under(mode), under(mode)]
    factor = 2
    keys.append(under(mode))
    Hidden.offset = 1
    assert len({*keys, under(mode)}) == 3


SETTINGS = {"factor": 1}
LOG = logging.getLogger(__name__)


def current_factor():
    return SETTINGS["factor"]


class ReadsGlobal(BaseTorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        LOG.debug("scaling %s", func)
        return func(*args, **(kwargs or {})) * SETTINGS["factor"]


class ReadsThroughHelper(ms.Mode):
    @property
    def factor(self):
        return [current_factor() for _ in range(1)]


@pytest.mark.parametrize("kind", [ReadsGlobal, ReadsThroughHelper])
def test_a_mode_may_keep_its_settings_in_a_global(kind, monkeypatch):
    cached = ms.cache_by_layout(lambda: object())
    with kind():
        before = cached()
        assert cached() is before
        monkeypatch.setitem(SETTINGS, "factor", 2)
        assert cached() is not before
    assert cached.last_miss().endswith("SETTINGS['factor']: 1 → 2")


@pytest.mark.parametrize("kind", [Scale, PlainScale, StatedScale])
@pytest.mark.parametrize("make", [torch.ones, np.ones])
def test_a_mode_that_holds_values_never_hits_and_is_not_held(kind, make):
    cached, mode = ms.cache_by_layout(lambda: object()), kind(make(2))
    held = weakref.ref(mode.factor)
    with mode:
        assert cached() is not cached()
    assert "nothing matches" in cached.last_miss() and cached.cache_info().currsize == 0
    del mode
    gc.collect()
    assert held() is None


class Labelled(float):
    def __init__(self, value):
        self.label = "rate"


class LabelledArray(np.ndarray):
    def __array_finalize__(self, source):
        self.label = "rates"


def test_a_value_that_also_has_attributes_counts_by_both():
    mode = Scale(Labelled(2))
    before = under(mode)
    assert under(mode) == before
    mode.factor = Labelled(3)
    assert under(mode) != before
    mode.factor = np.ones(1).view(LabelledArray)
    assert under(mode) != under(mode)


def test_a_functions_attributes_count():
    def schedule():
        return schedule.rate * rate

    rate = 5  # of the same name
    schedule.rate = 1
    before = ms.fingerprint(schedule)
    assert ms.fingerprint(schedule) == before
    schedule.rate = 2
    assert ms.fingerprint(schedule) != before


def test_a_dead_modes_address_gives_no_hit():
    assert len({under(Scale(1)) for _ in range(50)}) == 50


def test_what_every_mode_inherits_from_us_is_not_keyed():
    class Empty(ms.Mode):
        pass

    with Empty():
        assert "__exit__" not in repr(ms.fingerprint()._parts)
