import pytest

import modestack as ms

HEADER = """\
import contextlib, unittest, pytest, torch, modestack as ms
from torch.overrides import BaseTorchFunctionMode as Plain
class Ours(ms.Mode): pass
"""


@pytest.mark.parametrize(
    ("leak", "message"),
    [
        ("ms.set_default_device('meta')", "left the default device 'meta', opened at *.py:5"),
        ("ms.device('meta').__enter__()", "left modestack.device('meta'), opened at *.py:5"),
        ("ms.enable(Ours())", "left the mode Ours, opened at *.py:5"),
        ("ms.use(Plain()).__enter__()", "left the mode BaseTorchFunctionMode, opened at *.py:5"),
        ("ms.suspend_all().__enter__()", "left a suspension, opened at *.py:5"),
        ("Plain().__enter__()", "left the mode BaseTorchFunctionMode, opened by torch"),
        ("torch.device('meta').__enter__()", "left torch.device('meta'), opened by torch"),
        ("torch.set_default_device('meta')", "left the default device 'meta', opened by torch"),
    ],
)
def test_a_leak_fails_its_test_and_the_next_starts_clean(pytester, run_pytest, leak, message):
    pytester.makepyfile(
        f"""{HEADER}def test_leaks():
    {leak}

def test_next():
    assert not ms.stack() and torch.get_default_device().type == "cpu"
    with Ours() as mode:
        torch.set_default_device("meta")
        assert torch.ones(1).is_meta and ms.find(Ours)
        torch.set_default_device(None)
"""
    )
    result = run_pytest()
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines([f"  {message}", "FAILED *test_leaks*"])


def test_what_fixtures_hold_or_clean_up_is_no_leak(pytester, run_pytest):
    pytester.makepyfile(
        HEADER
        + """
@pytest.fixture(scope="module")
def wide():
    with ms.device("meta"), Plain(): yield

@pytest.fixture(scope="module")
def late():
    with Ours(): yield

@pytest.fixture
def narrow():
    with Ours(): yield
    ms.set_default_device(None)

def test_wide(wide): assert torch.ones(1).is_meta
def test_cleaned_by_a_fixture(narrow): ms.set_default_device("cpu")
def test_cleaned_by_a_finalizer(request): request.addfinalizer(ms.enable(Ours()).remove)
def test_late(request): request.getfixturevalue("late")

class Case(unittest.TestCase):
    def test_cleaned_by_unittest(self): self.enterContext(ms.device("cpu"))
"""
    )
    run_pytest().assert_outcomes(passed=5)


def test_a_wider_fixture_gets_back_what_a_test_took(pytester, run_pytest):
    pytester.makepyfile(
        HEADER
        + """
@pytest.fixture(scope="module", autouse=True)
def wide():
    ms.set_default_device("meta")
    with Ours(): yield
    ms.set_default_device(None)

def test_changes_the_default(): ms.set_default_device("cpu")
def test_sets_the_same_default(): ms.set_default_device("meta")
def test_pops(): torch.overrides._pop_mode()
def test_next(): assert torch.ones(1).is_meta and ms.find(Ours)
"""
    )
    result = run_pytest()
    result.assert_outcomes(failed=2, passed=2)
    result.stdout.fnmatch_lines(["  lost the default device 'meta'*", "  lost the mode Ours*"])


def test_a_leak_hides_no_failure_and_a_fixture_answers_for_its_own(pytester, run_pytest):
    pytester.makepyfile(
        HEADER
        + """
@pytest.fixture
def leaky(): ms.enable(Ours())

def test_fails():
    ms.enable(Ours())
    raise KeyError("its own")

def test_is_innocent(leaky): pass
def test_next(): assert not ms.stack()
"""
    )
    result = run_pytest()
    result.assert_outcomes(failed=1, passed=2, errors=1)
    result.stdout.fnmatch_lines(["*teardown of test_is_innocent*", "*KeyError: 'its own'"])


def test_a_fixture_that_cleans_up_can_read_the_tests_report(pytester, run_pytest):
    pytester.makeconftest("""
        import pytest
        @pytest.hookimpl(wrapper=True, tryfirst=True)
        def pytest_runtest_makereport(item):
            item.report = yield
            return item.report
    """)
    pytester.makepyfile(
        HEADER
        + """
@pytest.fixture
def tidy(request):
    yield
    print("captured as usual")
    ms.set_default_device(None)
    assert request.node.report.when == "call"

def test_is_innocent(tidy): ms.set_default_device("meta")
"""
    )
    result = run_pytest()
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*captured as usual*")


def test_a_leaked_scope_is_told_once_and_cleared_whole(pytester, run_pytest):
    # pytester unloads what its run imports, and torch's modules cannot be loaded twice.
    with ms.distributed.auto_wait():
        pass
    pytester.makepyfile(
        HEADER
        + """
def test_leaks(): ms.distributed.auto_wait().__enter__()
def test_next(): assert not torch._C._len_torch_dispatch_stack()

@pytest.mark.xfail
def test_is_no_excuse(): ms.enable(Ours())
"""
    )
    result = run_pytest()
    result.assert_outcomes(failed=2, passed=1)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    told = {line.split(",")[0] for line in result.outlines if line.startswith("  left")}
    assert told == {"  left the mode AutoWait", "  left the mode Ours"}
