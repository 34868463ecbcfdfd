import copy
import subprocess
import sys
import unittest
from unittest import mock

import pytest

from modestack.testing import Capability, _capabilities, register_capabilities, requires_capability
from modestack.testing._devices import present_types


@pytest.fixture(autouse=True)
def vendor_capabilities(monkeypatch):
    monkeypatch.setattr(_capabilities, "_declared", copy.deepcopy(_capabilities._declared))
    for device_type in present_types():
        register_capabilities(device_type, {"vendor.yes": True, "vendor.no": False})
    register_capabilities("vendor", {"vendor.only": True})


NOTHING_MAY_RUN = """
import unittest, pytest
from pathlib import Path
from modestack.testing import requires_capability

def note(*args):
    Path("set-up").touch()

@pytest.fixture(scope="session", autouse=True)
def session(): note()
@pytest.fixture(scope="module")
def module(): note()
@pytest.fixture
def function(): note()
setup_module = note

@{require}({name!r})
def test_function(module, function, ms_device): note()

@{require}("vendor.yes")
@{require}({name!r})
@pytest.mark.ranks(2)
def test_on_ranks(ms_mesh): note()

@{require}({name!r})
class TestPlain:
    setup_class = note
    def test_method(self, module): note()

class Case(unittest.TestCase):
    setUpClass = classmethod(note)
    setUp = note
    @{require}({name!r})
    def test_method(self): note()
"""


@pytest.mark.parametrize("require", ["pytest.mark.requires_capability", "requires_capability"])
@pytest.mark.parametrize(
    ("name", "outcome", "message"),
    [
        ("vendor.no", "skipped", "cpu does not support vendor.no"),
        ("vendor.only", "errors", "Device 'cpu' has not declared the capability 'vendor.only'"),
        ("distributed.fdsp2", "errors", "Did you mean 'distributed.fsdp2'?"),
        ("dtensor", "errors", "Did you mean 'distributed.dtensor'?"),
    ],
)
def test_a_refused_test_sets_nothing_up(
    pytester, run_pytest, monkeypatch, require, name, outcome, message
):
    pytester.makepyfile(NOTHING_MAY_RUN.format(require=require, name=name))
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **kwargs: pytest.exit("a worker began"))
    result = run_pytest("--modestack-device=cpu")
    result.assert_outcomes(**{outcome: 4})
    assert message in result.stdout.str()
    assert not (pytester.path / "set-up").exists()


def test_an_admitted_test_runs_beside_a_refused_one(pytester, run_pytest):
    pytester.makepyfile("""
        import unittest, pytest
        from modestack.testing import Capability, requires_capability

        class Case(unittest.TestCase):
            @classmethod
            def setUpClass(cls): cls.ready = True
            @requires_capability("vendor.no")
            def test_a(self): assert False
            @requires_capability("vendor.yes", Capability.NON_BLOCKING_COPY)
            def test_b(self): assert self.ready

        @requires_capability("vendor.yes")
        def test_with_a_fixture(tmp_path): assert tmp_path.exists()
    """)
    run_pytest().assert_outcomes(passed=2, skipped=1)


def test_a_mistake_is_not_hidden_by_a_skip(pytester, run_pytest):
    pytester.makepyfile("""
        import pytest
        @pytest.mark.requires_capability("vendor.no", "qqq")
        def test_unknown(): pass
        @pytest.mark.requires_capability()
        def test_empty(): pass
        @pytest.mark.requires_capability(["stream"])
        def test_list(): pass
        @pytest.mark.xfail
        @pytest.mark.requires_capability("strem")
        def test_expected_to_fail(): pass
        @pytest.mark.skip
        @pytest.mark.requires_capability("of.a.backend.that.is.not.installed")
        def test_skipped_by_its_author(): pass
    """)
    result = run_pytest()
    result.assert_outcomes(errors=4, skipped=1)
    result.stdout.fnmatch_lines(["*Unknown capability 'qqq'. The known ones are *safetensors*"])


@pytest.mark.parametrize(("fsdp1", "fsdp2"), [(True, True), (True, False), (False, True)])
def test_fsdp_means_both_versions(fsdp1, fsdp2):
    register_capabilities("vendor", {"distributed.fsdp1": fsdp1, "distributed.fsdp2": fsdp2})
    assert _capabilities.supports("vendor", Capability.DISTRIBUTED_FSDP) == (fsdp1 and fsdp2)


@pytest.mark.parametrize(
    "arguments", [("cpu:0", {}), ("cpu", ["stream"]), ("cpu", {"fine": True, "stream": "yes"})]
)
def test_a_bad_registration_changes_nothing(arguments):
    before = _capabilities.known_names()
    with pytest.raises((TypeError, ValueError), match="Expected"):
        register_capabilities(*arguments)
    assert _capabilities.known_names() == before


def test_ms_device_covers_the_devices_present(pytester, run_pytest):
    pytester.makepyfile("""
        import pytest, torch
        @pytest.fixture(scope="module")
        def weights(ms_device): return torch.ones(1, device=ms_device)
        def test_wide(weights, ms_device): assert weights.device == ms_device
        def test_narrow(ms_device): assert torch.ones(1, device=ms_device).device == ms_device
    """)
    run_pytest().assert_outcomes(passed=2 * len(present_types()))
    result = run_pytest("--modestack-device=cpu", "-v")
    result.assert_outcomes(passed=2)
    assert "test_narrow[cpu] PASSED" in result.stdout.str()


def test_only_its_own_name_parametrizes_ms_device_by_hand(pytester, run_pytest):
    pytester.makepyfile("""
        import pytest
        @pytest.mark.parametrize("ms_device_count", [1])
        def test_similar(ms_device, ms_device_count): pass
        @pytest.mark.parametrize("size, ms_device", [(1, "meta")])
        def test_by_hand(ms_device, size): pass
    """)
    result = run_pytest("--modestack-device=cpu", "-v")
    result.stdout.fnmatch_lines(["*test_similar?cpu-1? PASSED*", "*test_by_hand?1-meta? PASSED*"])


def test_ranks_on_a_device_that_declared_no_backend_are_an_error(pytester, run_pytest):
    pytester.makepyfile("""
        import pytest
        @pytest.mark.ranks(2)
        @pytest.mark.parametrize("ms_device", ["mps"], indirect=True)
        def test(ms_device): pass
    """)
    result = run_pytest()
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*'mps' has not declared the capability 'distributed.backend'*"])


def test_asking_for_an_absent_device_is_a_usage_error(run_pytest):
    result = run_pytest("--modestack-device=tpu")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*tpu: not present. Choose from cpu*"])


def run_unittest(*cases):
    result = unittest.TestResult()
    unittest.TestSuite(cases).run(result)
    return result


@pytest.fixture
def events():
    return []


@pytest.fixture
def Base(events):
    class Base(unittest.TestCase):
        setUpClass = classmethod(lambda cls: events.append("setUpClass"))
        tearDownClass = classmethod(lambda cls: events.append("tearDownClass"))

        def setUp(self):
            events.append("setUp")

    return Base


def test_plain_unittest_sets_up_only_for_admitted_tests(Base, events):
    class Case(Base):
        @mock.patch("os.getcwd")
        @requires_capability("vendor.no")
        def test_refused(self, getcwd):
            events.append("refused")

        @requires_capability("vendor.yse")
        def test_misspelt(self):
            events.append("misspelt")

        @requires_capability("vendor.yes")
        def test_admitted(self):
            events.append("admitted")

    result = run_unittest(Case("test_refused"), Case("test_misspelt"))
    assert events == []
    assert result.testsRun == 2
    assert "does not support vendor.no" in result.skipped[0][1]
    assert "Did you mean 'vendor.yes'" in result.errors[0][1]

    result = run_unittest(Case("test_refused"), Case("test_admitted"))
    assert events == ["setUpClass", "setUp", "admitted", "tearDownClass"]
    assert (len(result.skipped), result.wasSuccessful()) == (1, True)


def test_plain_unittest_guards_subclasses_and_users_of_a_mixin(Base, events):
    @requires_capability("vendor.no")
    class Guarded(Base):
        def test(self):
            events.append("test")

    class Child(Guarded):
        setUpClass = classmethod(lambda cls: events.append("own setUpClass"))

    class Mixin:
        @requires_capability("vendor.no")
        def test(self):
            events.append("test")

    class Mixed(Base, Mixin):
        pass

    assert len(run_unittest(Guarded("test"), Child("test"), Mixed("test")).skipped) == 3
    assert events == []


def test_the_decorator_decides_when_the_test_is_due(events):
    class Case(unittest.IsolatedAsyncioTestCase):
        @requires_capability("vendor.late")
        async def test(self):
            events.append("test")

    register_capabilities(present_types()[-1], {"vendor.late": lambda: True})
    assert run_unittest(Case("test")).wasSuccessful()
    assert events == ["test"]


def test_the_decorator_needs_a_name():
    with pytest.raises(TypeError, match="one or more capability names"):
        requires_capability(lambda: None)


def test_doctor_sim_and_the_decorator_work_without_pytest():
    script = """
import sys
sys.modules["pytest"] = sys.modules["_pytest"] = None
import torch
from modestack.testing import enable_sim, requires_capability, _doctor
_doctor.main()
enable_sim()
enable_sim()
print(requires_capability("non_blocking_copy")(torch.ones)(1, device="sim:1"))
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    rows = {line.split()[0]: line.split()[1:] for line in lines if line}
    assert rows["torch"][0] == sys.modules["torch"].__version__
    assert rows["distributed.fsdp2"][0] == "yes"
    assert rows["stream"][0] == "no"
    assert set(rows) >= {*Capability, "modestack", "python", "cpu", "cuda", "xpu", "sim"}
    assert lines[-1] == "tensor([1.], device='sim:1')"


def test_sim_refuses_a_slot_that_another_backend_holds():
    script = """
import torch, modestack.testing
torch.utils.rename_privateuse1_backend("npu")
modestack.testing.enable_sim()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "RuntimeError: Cannot enable sim: the backend 'npu' already holds" in result.stderr
