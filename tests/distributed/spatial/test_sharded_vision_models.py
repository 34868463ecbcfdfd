"""Whole models, as other people wrote them, train sharded as they do in one process."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import modestack as ms
from benchmarks.traffic import Traffic
from helpers.ranks import grid
from helpers.spatial_checks import assert_same, randn


def convnext():
    from transformers import ConvNextConfig, ConvNextForImageClassification

    config = ConvNextConfig(
        num_stages=3, hidden_sizes=[4, 8, 8], depths=[1, 2, 1], layer_scale_init_value=0.5
    )
    return ConvNextForImageClassification(config)


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=4, hidden_sizes=[8, 16, 16], depths=[1, 2, 1])
    return ResNetForImageClassification(config)


def train_both(mesh, dims, build):
    torch.manual_seed(0)
    whole = build().double().train()
    sharded = copy.deepcopy(whole)
    optimizers = [torch.optim.SGD(m.parameters(), 0.05, momentum=0.9) for m in (whole, sharded)]
    for step in range(3):
        images, labels = randn(3, 3, 40, 70, seed=step), torch.tensor([0, 1, step % 2])
        expected = whole(images, labels=labels).loss
        expected.backward()
        with Traffic() as traffic:
            with ms.distributed.on_mesh(mesh, strict=True):
                loss = sharded(ms.distributed.shard(images, dims), labels=labels).loss
            loss.backward()
        assert set(traffic.messages) == {"send", "recv", "allreduce"}
        assert_same(loss, expected)
        for ours, theirs in zip(sharded.parameters(), whole.parameters(), strict=True):
            assert type(ours.grad) is torch.Tensor
            assert_close(ours.grad, theirs.grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(sharded.state_dict(), whole.state_dict())


@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param(2, marks=pytest.mark.ranks(2, timeout=180)),
        pytest.param(3, marks=[pytest.mark.ranks(3, timeout=180), pytest.mark.slow]),
        pytest.param(4, marks=[pytest.mark.ranks(4, timeout=180), pytest.mark.slow]),
    ],
)
@pytest.mark.parametrize("build", [convnext, resnet])
def test_three_optimizer_steps_equal_one_process(ms_mesh, ranks, build):
    train_both(ms_mesh, -1, build)


@pytest.mark.slow
@pytest.mark.ranks(4, timeout=180)
@pytest.mark.parametrize("dims", [(0, -1), (-2, -1)], ids=str)
@pytest.mark.parametrize("build", [convnext, resnet])
def test_three_optimizer_steps_on_a_grid_equal_one_process(build, dims):
    train_both(grid(), dims, build)


@pytest.mark.slow
@pytest.mark.ranks(3, timeout=400)
def test_pretrained_resnet_50_gives_the_same_logits(ms_mesh):
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").double().eval()
    images = randn(1, 3, 224, 224)
    with torch.no_grad():
        with ms.distributed.on_mesh(ms_mesh, strict=True):
            logits = model(ms.distributed.shard(images, -1)).logits
        assert_same(logits, model(images).logits)


def run_example(ranks):
    script = Path(__file__).parents[3] / "examples" / "sharded_convnext.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--size", "64", "--batch", "2", "--steps", "3"]
    done = subprocess.run(
        [*torchrun, "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks), script, *options],
        env={**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    reports = re.findall(
        r"rank (\d): forward \d+ ms, backward \d+ ms, peak memory \d+", done.stdout
    )
    assert reports == [str(rank) for rank in range(ranks)]
    return [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]


def test_the_example_trains_and_reports_each_rank():
    assert len(set(run_example(2))) == 3


@pytest.mark.slow
def test_the_example_has_the_same_losses_on_one_rank_and_on_two():
    assert run_example(2) == pytest.approx(run_example(1), abs=1e-3)
