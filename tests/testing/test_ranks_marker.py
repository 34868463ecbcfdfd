import os
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

psutil = pytest.importorskip("psutil")

HEADER = """
import os, signal, subprocess, time, unittest, pytest, torch.distributed as dist
from pathlib import Path

pytestmark = pytest.mark.ranks(2)

@pytest.fixture(autouse=True)
def record_pid(request):
    Path(f"{request.node.name}.{dist.get_rank()}.pid").write_text(str(os.getpid()))
"""


def pids(pytester, test="*"):
    return {int(path.read_text()) for path in pytester.path.glob(f"{test}.*.pid")}


def alive(candidates):
    running = (p for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie")
    return candidates & {process.pid for process in running}


@pytest.fixture(scope="module")
def size(ms_mesh):
    return ms_mesh.size()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("function", [lambda x: x + 1, torch.square], ids=["lambda", "builtin"])
@pytest.mark.parametrize("drawn", [torch.rand(())])
def test_any_parameter_or_fixture_reaches_every_rank(function, drawn, size, tmp_path):
    (tmp_path / str(os.getpid())).touch()
    total = function(drawn)
    dist.all_reduce(total)
    assert total == size * function(drawn)
    assert len(list(tmp_path.iterdir())) == size == 2


def test_workers_are_reused_and_end_with_the_session(pytester, run_pytest):
    pytester.makepyfile(
        HEADER
        + """
@pytest.fixture(scope="module")
def shared():
    yield
    with open("torn-down", "a") as file: file.write("x")
    assert dist.get_rank() == 0, "a fault in teardown"

def test_first(shared): print("hello from", dist.get_rank())
def test_skips(): pytest.skip("not today")
def test_last(shared): pass

import torch
torch.default_generator.manual_seed(5)
def test_keeps_the_seed_of_its_module(): assert torch.initial_seed() == 5
def test_asks_late(request): assert request.getfixturevalue("tmp_path").is_dir()

class Case(unittest.TestCase):
    def setUp(self): self.size = dist.get_world_size()
    def test_case(self): self.assertEqual(self.size, 2)
"""
    )
    result = run_pytest("-rA")
    result.assert_outcomes(passed=5, skipped=1, errors=1)
    result.stdout.fnmatch_lines(["rank 1 of 2 failed:", "*a fault in teardown*"])
    result.stdout.fnmatch_lines(["?rank 0? hello from 0", "?rank 1? hello from 1", "*not today"])
    assert len(pids(pytester)) == 2
    assert not alive(pids(pytester) - {os.getpid()})
    assert (pytester.path / "torn-down").read_text() == "xx"


def test_a_rank_that_fails_dies_or_hangs_ends_its_test_and_its_workers(pytester, run_pytest):
    pytester.makepyfile(
        HEADER
        + """
def test_unseeded_ranks_differ():
    import torch
    seeds = [None, None]
    dist.all_gather_object(seeds, torch.initial_seed())
    assert seeds[0] != seeds[1]

def test_fails():
    rank = dist.get_rank()
    Path(f"child.{rank}.pid").write_text(str(subprocess.Popen(["sleep", "500"]).pid))
    dist.barrier()
    assert rank == 0
    dist.barrier()

def test_dies():
    dist.barrier()
    if dist.get_rank() == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()

@pytest.mark.ranks(2, timeout=2)
def test_hangs():
    if dist.get_rank() == 1:
        time.sleep(500)

@pytest.mark.xfail(raises=KeyError, strict=True)
def test_is_expected_to_fail():
    dist.barrier()
    raise KeyError

def test_leaks():
    import modestack
    dist.barrier()
    modestack.set_default_device("meta")
"""
    )
    result = run_pytest()
    result.assert_outcomes(passed=1, failed=4, xfailed=1)
    result.stdout.fnmatch_lines(
        [
            "rank 1 of 2 failed:",
            ">       assert rank == 0",
            "E       assert 1 == 0",
            "rank 0 of 2 died:",
            "The process ended with signal 9 *",
            "rank 1 of 2 hung:",
            "*line * in test_hangs",
            "*left the default device 'meta'*",
        ]
    )
    assert len(pids(pytester)) == 5 * 2 + 2
    assert not alive(pids(pytester))


def test_workers_end_when_pytest_is_killed(pytester):
    pytester.makepyfile(HEADER + "def test_waits(): time.sleep(500)")
    command = [sys.executable, "-m", "pytest", "-p", "modestack.testing.plugin"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: sum(p.stat().st_size > 0 for p in pytester.path.glob("*.pid")) == 2)
        process.send_signal(signal.SIGKILL)
    wait_until(lambda: not alive(pids(pytester)))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_misuse_is_explained(pytester, run_pytest):
    pytester.makepyfile("""
        import pytest
        def test_no_marker(ms_mesh): pass
        @pytest.mark.ranks(0)
        def test_zero(): pass
        @pytest.mark.ranks
        def test_bare(): pass
        @pytest.mark.ranks("2")
        def test_string(): pass
    """)
    result = run_pytest()
    result.assert_outcomes(errors=4)
    result.stdout.fnmatch_lines(["ms_mesh needs @pytest.mark.ranks(n)*", "ranks takes a positive*"])
