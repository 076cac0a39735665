"""A mask that is expanded over the batch is never made dense, whatever happens to the step."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kit import INF, NAN, Toy, trainer
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lightning_nanwatch import NanDetector, NanWatch
from lightning_nanwatch.base.nesting import stored_bytes, tensors_in
from lightning_nanwatch.data.slicing import sliced
from lightning_nanwatch.numerics.value_range import bad_rows, count_non_finite

SAMPLES, LENGTH = 64, 128
CAUSAL = torch.full((4096, LENGTH + 1), -INF).triu(1)[:LENGTH, :LENGTH]
MASK = CAUSAL.expand(SAMPLES, 1, LENGTH, LENGTH)


class Attends(Toy):
    def __init__(self, is_a_buffer, raises):
        super().__init__()
        self.passes_on, self.raises = nn.Identity(), raises
        self.register_buffer("mask", MASK if is_a_buffer else None, persistent=False)

    def training_step(self, batch, batch_idx):
        x, mask = batch[0], self.passes_on(batch[1] if self.mask is None else self.mask[: len(batch[0])])
        if self.trainer.log_every_n_steps == 1:  # the logged attention logits would be as large as the dense mask
            return (self.body(x) * mask[:, 0, -1, :3].exp()).square().mean()
        tokens = self.body(x)[:, None, None].repeat(1, 1, LENGTH, 1)
        mixed = F.scaled_dot_product_attention(tokens, tokens, tokens, attn_mask=mask)[:, 0, -1]
        return -torch.distributions.Normal(mixed, 1.0, validate_args=self.raises).log_prob(x.new_ones(())).mean()


@pytest.mark.parametrize(
    ("trouble", "is_a_buffer"), [(None, False), ("NaN", False), ("exception", False), ("NaN", True)]
)
def test_no_allocation_is_near_the_size_of_the_dense_mask(trouble, is_a_buffer):
    def collate(samples):
        return [*default_collate(samples), *([] if is_a_buffer else [MASK[: len(samples)]])]

    x = torch.rand(2 * SAMPLES, 3)
    x[SAMPLES + 5] = NAN if trouble else 0.0
    detector = NanDetector(save="replay")
    made = trainer(
        NanWatch(), detector, logger=CSVLogger("."), log_every_n_steps=50 if trouble else 1, accelerator="cpu"
    )
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        made.fit(
            Attends(is_a_buffer, trouble == "exception"), DataLoader(TensorDataset(x), SAMPLES, collate_fn=collate)
        )
    allocated = [event.nbytes() for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert [incident.records for incident in detector.incidents] == ([(SAMPLES + 5,)] if trouble else [])
    assert 0 < max(allocated) < MASK.nbytes / 2


def test_an_expanded_tensor_counts_as_it_shows():
    row = torch.tensor([1.0, NAN, INF])
    assert count_non_finite(row.expand(5, 3)) == 10
    assert bad_rows(row.expand(5, 3)) == (0, 1, 2, 3, 4)
    assert bad_rows(row[:, None].expand(3, 5)) == (1, 2)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("as_array", [False, True])
def test_a_slice_of_an_expanded_tensor_has_the_same_values_and_stays_expanded(axis, as_array):
    values = torch.arange(4.0).unsqueeze(axis).expand(4, 4)
    part = sliced(np.broadcast_to(values.numpy(), (4, 4)) if as_array else values, 4, [0, 2, 3], [0])
    ((_, found),) = tensors_in(part)
    assert found.tolist() == values[[0, 2, 3]].tolist()
    assert stored_bytes(found) == (12 if axis else 16)
