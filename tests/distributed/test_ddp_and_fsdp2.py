import functools
import sys
from collections import Counter
from pathlib import Path

import forks
import pytest
import torch
import torch.distributed.nn
import torch.nn.functional as F
from jobs import Job, assert_equal, free_port, own_batches, spread, weights_of
from kit import BAD, NAN, Toy, batches, fit, fp16, loader, marked_line, put, scalars, trainer
from lightning.pytorch import Callback, strategies
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torchmetrics import MeanSquaredError

from lightning_nanwatch import AdamEpsTuner, NanDetector, NanWatch, Rollback

STRATEGIES = {
    "ddp": DDPStrategy,
    "static": functools.partial(DDPStrategy, static_graph=True),
    "unused": functools.partial(DDPStrategy, find_unused_parameters=True, gradient_as_bucket_view=True),
    "fsdp2": lambda **options: strategies.ModelParallelStrategy(
        data_parallel_size=2, tensor_parallel_size=1, **options
    ),
    "tensor": lambda **options: strategies.ModelParallelStrategy(
        data_parallel_size=1, tensor_parallel_size=2, **options
    ),
}


@pytest.fixture(autouse=True)
def _only_where_the_libraries_can(request):
    strategy = getattr(request.node, "callspec", None) and request.node.callspec.params.get("strategy")
    if strategy in ("fsdp2", "tensor") and not hasattr(strategies, "ModelParallelStrategy"):
        pytest.skip("needs Lightning 2.3")
    if strategy == "fsdp2" and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch has no FSDP2 for CPUs")


class Spread(Toy):
    def __init__(self, objective=None, optimizer=None, **attributes):
        super().__init__(objective, optimizer, error=MeanSquaredError, **attributes)
        self.wrapped = False

    def configure_model(self):
        mesh, self.wrapped = (None if self.wrapped else getattr(self, "device_mesh", None)), True
        if mesh is not None and mesh["tensor_parallel"].size() > 1:
            parallelize_module(self.body, mesh["tensor_parallel"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        elif mesh is not None:
            for part in (self.body[0], self.body):
                fully_shard(part, mesh=mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch)
        self.error(*batch)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log("error", self.error, on_step=False, on_epoch=True)
        return loss


def in_the_input(model, x, y):
    return F.mse_loss(model.body(x), y)


def in_the_forward_pass(model, x, y):
    return F.mse_loss(model.body(y.log()), x)  # here


def in_the_backward_pass(model, x, y):
    return (model.body(x) * (y + 1)).square().sqrt().mean()  # here


def in_the_loss_alone(model, x, y):
    return F.mse_loss(model.body(x), y) + y.log().mean()  # here


def across_a_gather(model, x, y):
    spare = (-y[:, :1] * (model.global_rank == 0)).sqrt()
    features = model.body(y.log())  # here
    gathered = torch.cat(torch.distributed.nn.all_gather(torch.cat([spare, features], 1)))[:, 1:]
    return F.cross_entropy(gathered[:6] @ gathered.T, torch.arange(6))


PHASES = {
    in_the_input: "input",
    in_the_forward_pass: "forward",
    in_the_backward_pass: "backward",
    in_the_loss_alone: "forward",
    across_a_gather: "forward",
}


def skip_one(rank, strategy, name, bad=(BAD,), on=(1,), **options):
    objective, watch = globals()[name], NanWatch()
    rank = 0 if strategy == "tensor" else rank  # its ranks share each batch
    spoil = put(NAN) if objective is in_the_input else put(-1.0, into="y")
    data = own_batches(rank, spoil, bad=bad, on=on)
    watched = fit(Spread(objective), data, watch, **spread(STRATEGIES[strategy]()), **options)
    left_out = {4, 5} if options else bad
    clean = fit(
        Spread(objective),
        own_batches(rank, bad=left_out, without_bad=True),
        **spread(STRATEGIES[strategy]()),
        **options,
    )
    return watch.incidents, *((weights_of(each), dict(each.callback_metrics)) for each in (watched, clean))


def check_skip(results, objective, *, rank=1, batch_idx=BAD):
    for incidents, watched, clean in results:
        assert incidents == results[0][0]
        assert_equal(watched, clean)
        assert_equal(watched[0], results[0][1][0])
    (incident,) = results[0][0]
    assert (incident.rank, incident.batch_idx, incident.phase, incident.samples) == (
        rank,
        batch_idx,
        PHASES[objective],
        (2,),
    )
    assert incident.line == (None if objective is in_the_input else marked_line(objective))
    return incident


@pytest.mark.parametrize("objective", PHASES)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_a_fault_on_rank_1_is_named_and_left_out(job, strategy, objective):
    check_skip(job.run(skip_one, strategy, objective.__name__), objective)


@pytest.mark.parametrize(("strategy", "bad"), [("static", 0), ("static", BAD), ("unused", 0), ("ddp", 0), ("fsdp2", 0)])
def test_ddps_options_and_a_bad_first_step(job, strategy, bad):
    check_skip(job.run(skip_one, strategy, "in_the_backward_pass", bad=(bad,)), in_the_backward_pass, batch_idx=bad)


@pytest.mark.parametrize("strategy", ["ddp", "unused", "fsdp2"])
def test_accumulation(job, strategy):
    check_skip(job.run(skip_one, strategy, "in_the_backward_pass", accumulate_grad_batches=2), in_the_backward_pass)


def test_of_several_ranks_the_lowest_is_named_and_all_are_listed(job):
    incident = check_skip(job.run(skip_one, "ddp", "in_the_forward_pass", on=(0, 1)), in_the_forward_pass, rank=0)
    assert "ranks 0 and 1" in incident.notes[0]


@pytest.mark.parametrize("strategy", ["tensor"])
def test_tensor_parallelism(job, strategy):
    check_skip(job.run(skip_one, strategy, "in_the_backward_pass", on=(0,)), in_the_backward_pass, rank=0)


def test_four_processes():
    four = Job(4)
    try:
        check_skip(four.run(skip_one, "ddp", "across_a_gather", on=(3,)), across_a_gather, rank=3)
    finally:
        four.stop()


def bad_buffer(rank):
    def objective(model, x, y):
        model.level.lerp_(y.log().mean(), 0.1)
        return F.mse_loss(model.body(x), y)

    (model := Spread(objective)).register_buffer("level", torch.zeros(()))
    finished = fit(model, own_batches(rank, put(-1.0, into="y")), watch := NanWatch(), **spread("ddp"))
    return [(each.rank, each.op, each.outcome) for each in watch.incidents], weights_of(finished), model.level


def test_a_buffer_that_is_bad_on_one_rank_makes_all_skip(job):
    zero, one = job.run(bad_buffer)
    assert zero[0] == one[0] == [(1, "log", "skipped")]
    assert_equal(zero[1], one[1])
    assert one[2].isfinite()


def second_time(rank, what):
    seen = set()

    def objective(model, x, y):
        again, flips = (model.global_step in seen), rank == 1 and model.global_step in (2, 5)
        seen.add(model.global_step)
        if again and flips and what == "raises":
            raise KeyError("only on replay")
        return torch.cat(torch.distributed.nn.all_gather(model.body(x))).mean() + (NAN if flips and not again else 0)

    finished = fit(Spread(objective), own_batches(rank), watch := NanWatch(), **spread("ddp"))
    return watch.incidents, finished.global_step


def test_a_fault_that_does_not_recur_points_at_its_device(job):
    ((incident,), _), _ = job.run(second_time, "passes")
    assert (incident.phase, incident.rank, incident.device, incident.count) == ("unknown", 1, "cpu", 2)
    assert "all 2 were on this one device" in str(incident)
    assert incident.host in str(incident)


def test_a_replay_that_raises_on_one_rank_before_a_collective_hangs_nobody(job):
    for (incident,), steps in job.run(second_time, "raises"):
        assert (incident.phase, steps, "only on replay" in incident.cause) == ("unknown", 8, True)


class Validating(Spread):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.body(batch[0]).mean() + batch[1].log().mean(), sync_dist=True)


def uneven_validation(rank):
    validation = own_batches(rank, put(-1.0, into="y"), count=3 + 2 * rank, bad=[4] * rank)
    fit(
        Validating(),
        own_batches(rank),
        watch := NanWatch(),
        validation=validation,
        max_epochs=2,
        logger=True,
        **spread("ddp"),
    )
    return watch.incidents


def test_validation_with_uneven_batch_counts(job):
    zero, one = job.run(uneven_validation)
    assert zero == one
    assert [(each.stage, each.rank, each.op, each.count) for each in zero] == [("validate", 1, "log", 2)]


def overflowing(model, x, y):
    return F.mse_loss(model.body[2](model.body[0](x * 300 * y) / 1e4), y)


def rescue(rank, what, strategy="ddp"):
    def poison(trainer, module, *_):
        if trainer.global_step == 7 and rank == 1:
            weight = module.body[0].weight.data
            getattr(weight, "_local_tensor", weight)[0] = NAN

    def run(**more):
        watch = NanWatch(without=["SampleFilter"] if what == "fallback" else [])  # it would drop the bright samples
        parts, options, plugins, model, spoil = [watch], {}, [], Spread(), None
        if what == "fallback":
            model, spoil, plugins = Spread(overflowing), put(3e3), fp16()["plugins"]
        elif what == "true half":
            options = {"precision": "16-true"}
        elif what == "eps":
            model = Spread(lambda model, x, y: F.mse_loss(model.body(x), y) * 1e-13)
            parts.append(AdamEpsTuner())
        else:
            parts += [
                Rollback(every_n_steps=5),
                type("Poison", (Callback,), {"on_train_batch_end": staticmethod(poison)})(),
            ]
        data = own_batches(rank, spoil, bad=range(3, 12), count=12)
        return fit(model, data, *parts, **spread(STRATEGIES[strategy](), plugins), **options, **more), watch

    run()[0].save_checkpoint("rescued.ckpt")
    resumed, watch = run(ckpt_path="rescued.ckpt", max_epochs=2)
    straight = run(max_epochs=2)[0]
    eps = resumed.optimizers[0].param_groups[0]["eps"]
    return (
        (resumed.precision, eps, [each.outcome for each in watch.incidents]),
        weights_of(resumed),
        weights_of(straight),
    )


@pytest.mark.parametrize(
    ("what", "strategy", "expected"),
    [
        ("fallback", "ddp", ("bf16-mixed", 1e-8, ["fallback"])),
        ("true half", "ddp", ("16-mixed", 1e-8, ["fallback"])),
        ("eps", "ddp", ("32-true", 1e-12, [])),
        ("rollback", "ddp", ("32-true", 1e-8, ["rolled_back"])),
        ("rollback", "fsdp2", ("32-true", 1e-8, ["rolled_back"])),
    ],
)
def test_every_rescue_survives_a_resume_with_identical_replicas(job, what, strategy, expected):
    zero, one = job.run(rescue, what, strategy)
    assert zero[0] == one[0] == expected
    assert_equal(zero[1], one[1])
    assert all(each.isfinite().all() for each in zero[1].values())
    if what != "eps":  # the tuner's count of looks starts again
        assert_equal(zero[1], zero[2])


def logged(rank, strategy):
    data = own_batches(0 if strategy == "tensor" else rank)
    board = TensorBoardLogger(".", "spread", 0)
    fit(Spread(), data, NanWatch(), logger=board, log_every_n_steps=4, **spread(STRATEGIES[strategy]()))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "tensor"])
def test_logged_norms_and_statistics_are_those_of_one_process(job, strategy):
    job.run(logged, strategy)
    pairs = zip(own_batches(0), own_batches(strategy != "tensor"), strict=True)
    data = [tuple(map(torch.cat, zip(*pair, strict=True))) for pair in pairs]
    fit(Toy(), data, NanWatch(), logger=TensorBoardLogger(".", "single", 0), log_every_n_steps=4)
    kinds = ["grad_norm", "weight_norm", "weight_max", "update_ratio"]
    tags = ["/grad_norm", "/grad_norm_max", ".activation_max/body.0", ".activation_rms/body.2"]
    for tag in tags + [f".{kind}/body.{name}" for kind in kinds for name in ("0.weight", "2.bias")]:
        single = scalars("single/version_0", f"nanwatch{tag}")
        assert scalars("spread/version_0", f"nanwatch{tag}") == pytest.approx(single, rel=1e-4), tag


def collectives(rank, log_every_n_steps):
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.extend([str(func)] * (func.namespace == "c10d"))
            return func(*args, **(kwargs or {}))

    class OneStep(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx in (12, 13):
                mode.__enter__() if batch_idx == 12 else mode.__exit__(None, None, None)

    found = []
    for callbacks in ([], [NanWatch()]):
        seen, mode = [], Counting()
        fit(
            Toy(),
            own_batches(rank, count=14),
            *callbacks,
            OneStep(),
            logger=True,
            log_every_n_steps=log_every_n_steps,
            **spread("ddp"),
        )
        found.append(sorted(seen))
    return found


def test_a_healthy_step_costs_one_all_reduce_and_no_barrier(job):
    (bare, watched), _ = job.run(collectives, 50)
    assert watched == sorted([*bare, "c10d.allreduce_.default"])


def test_a_logged_step_costs_a_few_all_reduces_and_no_barrier(job):
    (bare, watched), _ = job.run(collectives, 13)
    added = Counter(watched) - Counter(bare)
    assert list(added) == ["c10d.allreduce_.default"]
    assert 1 < added.total() <= 13


def launched(strategy, raises):
    class Raising(Toy):
        def training_step(self, batch, batch_idx):
            assert self.global_rank == 0 or not batch[0].isnan().any()
            return self.loss(*batch)

    watch = NanDetector() if raises else NanWatch()  # which would rescue the step
    made = trainer(watch, strategy=strategy, devices=2, use_distributed_sampler=False)
    made.fit(Raising() if raises else Toy(), loader(batches(put(NAN))))
    print("in the parent:", [(each.phase, each.outcome) for each in watch.incidents])


def launch(strategy, raises):
    here = Path(__file__)
    code = f"import sys; sys.path += {[str(here.parent), str(here.parents[1])]}\nfrom {here.stem} import launched\n"
    Path("script.py").write_text(f"{code}if __name__ == '__main__':\n    launched({strategy!r}, {raises})\n")
    return forks.run("script.py", env={"MASTER_PORT": str(free_port()), "OMP_NUM_THREADS": "1"})


def test_under_ddp_spawn_it_is_reported_once_and_the_parent_sees_it():
    ended = launch("ddp_spawn", False)
    assert "in the parent: [('input', 'skipped')]" in ended.stdout
    assert ended.stderr.count("bad data in the batch") == 1


def test_an_exception_on_one_rank_ends_the_job_with_what_that_rank_knows():
    ended = launch("ddp", True)
    assert ended.returncode != 0
    assert "AssertionError" in ended.stderr
    assert "bad data in the batch" in ended.stderr or sys.version_info < (3, 11)
