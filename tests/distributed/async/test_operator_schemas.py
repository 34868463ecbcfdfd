"""Which arguments an operator is taken to write, where its schema does not say."""

import pytest
import torch

from modestack._torch.operators import describe

aten = torch.ops.aten
TRAINING = (True, 0.5, 1e-5)

# The arguments after the input, from a weight and the two statistics.
NORMS = {
    aten.batch_norm.default: lambda w, *stats: (w, w, *stats, *TRAINING, False),
    aten.instance_norm.default: lambda w, *stats: (w, w, *stats, *TRAINING, False),
    aten.native_batch_norm.default: lambda w, *stats: (w, w, *stats, *TRAINING),
    aten._native_batch_norm_legit.default: lambda w, *stats: (w, w, *stats, *TRAINING),
    aten._native_batch_norm_legit.no_stats: lambda w, *stats: (w, w, *TRAINING),
    aten._native_batch_norm_legit_functional.default: lambda w, *stats: (w, w, *stats, *TRAINING),
    aten._native_batch_norm_legit_no_training.default: lambda w, *stats: (w, w, *stats, 0.5, 1e-5),
    aten._batch_norm_with_update.default: lambda w, *stats: (w, w, *stats, 0.5, 1e-5),
    aten._batch_norm_with_update_functional.default: lambda w, *stats: (w, w, *stats, 0.5, 1e-5),
    aten._batch_norm_no_update.default: lambda w, *stats: (w, w, *stats, 0.5, 1e-5),
    aten.batch_norm_update_stats.default: lambda w, *stats: (*stats, 0.5),
}


@pytest.mark.parametrize("op", NORMS, ids=str)
def test_a_norm_is_taken_to_write_exactly_what_it_changes(op):
    args = torch.arange(24.0).view(2, 3, 4), *NORMS[op](*(torch.ones(3) for _ in range(3)))
    tensors = {n: t for n, t in describe(op).named(args, {}).items() if torch.is_tensor(t)}
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    op(*args)
    changed = [name for name, tensor in tensors.items() if not torch.equal(tensor, before[name])]
    assert list(describe(op).written) == changed
