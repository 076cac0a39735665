"""The guard needs a ``Loop``, and nothing of Lightning's."""

import json
import subprocess
import sys

import plain_loop
import pytest
import torch
from kit import BAD, NAN, marked_line
from plain_loop import PlainLoop, data, guard_for

import lightning_nanwatch
from lightning_nanwatch import NonFiniteError, Rollback


def assert_same(one, other):
    states = ([each.module.state_dict(), each.optimizers[0].state_dict()["state"]] for each in (one, other))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_plain_loop_is_diagnosed_and_goes_on_as_if_the_batch_had_never_come():
    guard = guard_for(loop := PlainLoop())
    loop.train(data(negative_at=BAD), guard)
    (incident,) = guard.ledger.incidents
    assert (incident.step, incident.op, incident.kind, incident.outcome) == (BAD, "log", "domain", "skipped")
    assert (incident.file, incident.line, incident.samples) == (plain_loop.__file__, marked_line(PlainLoop), (2,))
    assert_same(loop, PlainLoop().train_bare(data()[:BAD] + data()[BAD + 1 :]))


def test_without_a_remedy_it_ends_before_the_weights_are_touched():
    guard = guard_for(loop := PlainLoop(), skips=False)
    with pytest.raises(NonFiniteError, match="log"):
        loop.train(data(negative_at=BAD), guard)
    assert_same(loop, PlainLoop().train_bare(data()[:BAD]))


def test_a_plain_loop_is_rolled_back():
    guard = guard_for(loop := PlainLoop())
    guard.add(*Rollback(every_n_steps=3)._plugins(guard, "fit", asked_for=True))
    loop.train(data()[:4], guard)
    loop.optimizers[0].param_groups[0]["lr"] = NAN
    loop.train(data()[4:], guard)
    assert [(each.step, each.phase, each.outcome) for each in guard.ledger.incidents] == [
        (4, "optimizer", "rolled_back")
    ]
    assert_same(loop, PlainLoop().train_bare(data()[:3] + data()[6:]))


def test_such_a_rescue_imports_no_lightning():
    """The package's own ``__init__`` exports the callbacks, so an empty parent takes its place."""
    code = (
        "import runpy, sys, types;"
        "sys.modules['lightning_nanwatch'] = parent = types.ModuleType('lightning_nanwatch');"
        f"parent.__path__ = {list(lightning_nanwatch.__path__)!r};"
        "import lightning_nanwatch.remedies.rollback, lightning_nanwatch.remedies.precision.fallback;"
        f"runpy.run_path({plain_loop.__file__!r}, run_name='__main__')"
    )
    found = json.loads(subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout)
    assert [(each["op"], each["outcome"]) for each in found["incidents"]] == [("log", "skipped")]
    assert not {"lightning", "pytorch_lightning", "lightning_fabric"}.intersection(found["packages"])
