"""Each private name that the adapters use. A release of torch or Lightning that moves one fails here, by name."""

import operator
import re
from pathlib import Path

import pytest
import torch
from kit import Toy, batches, fit, fp16

import lightning_nanwatch

PACKAGE = Path(lightning_nanwatch.__file__).parent
ADAPTERS = {"torch_internals.py", "internals.py", "loader_tap.py", "loaders.py", "patch_table.py"}


@pytest.mark.parametrize(
    "name",
    [
        "_C._current_autograd_node",
        "_C._dispatch_has_kernel_for_dispatch_key",
        "_C._get_dispatch_mode",
        "_foreach_norm",
        "_dynamo.eval_frame.OptimizedModule",
        "utils._python_dispatch._disable_current_modes",
        "_utils._flatten_dense_tensors",
        "autograd._get_sequence_nr",
        "autograd.graph._engine_run_backward",
        "ops.aten.add.Tensor._op_dk",
        "ops.aten.add.Tensor._schema",
        "Tensor._values",
        "Tensor._version",
        "utils._pytree.tree_flatten",
        "utils._python_dispatch.TorchDispatchMode",
    ],
)
def test_torch_still_has(name):
    assert operator.attrgetter(name)(torch) is not None


@pytest.mark.parametrize(
    "name",
    [
        "_logger_connector._callback_metrics",
        "_logger_connector._logged_metrics",
        "_logger_connector._progress_bar_metrics",
        "_logger_connector.on_batch_end",
        "_logger_connector.should_update_logs",
        "fit_loop._results._forked_name",
        "fit_loop._should_accumulate",
        "fit_loop.epoch_loop._batches_that_stepped",
        "fit_loop.epoch_loop._results.update_metrics",
        "fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total",
        "fit_loop.epoch_loop.manual_optimization.optim_step_progress.total",
        "fit_loop.epoch_loop.update_lr_schedulers",
        "lightning_module._buffers",
        "lightning_module._param_requires_grad_state",
        "lightning_module._parameters",
        "precision_plugin._clip_gradients",
        "precision_plugin.scaler._per_optimizer_states",
        "strategy._lightning_optimizers",
    ],
)
def test_a_trainer_still_has(name):
    finished = fit(Toy(), batches(count=1), **fp16())
    finished.training = True
    assert operator.attrgetter(name)(finished) is not None


def test_no_private_name_of_another_object_is_used_outside_the_adapters():
    foreign = re.compile(r"(?<!self)(?<!cls)(?<!sys)\._(?!fields|make|replace\b)[a-z]\w*")
    sources = [file for file in PACKAGE.rglob("*.py") if file.name not in ADAPTERS]
    paths = re.compile(r'"(trainer|loop|module|optimizer|checkpoint)\.[\w.{}]+"')  # wrap() holds these to the table
    found = {(file.name, name) for file in sources for name in foreign.findall(paths.sub("", file.read_text()))}
    assert found == set()
