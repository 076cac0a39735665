"""Whatever a step does with its modules works as it does without us, and what it makes holds nothing of ours."""

import copy
import functools
import gc
import io
import pickle
import threading
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from kit import Toy, assert_same, batches, events, fit, fp16, put, scalars
from lightning.pytorch import Callback
from lightning.pytorch.loggers import TensorBoardLogger
from torch import func, nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from lightning_nanwatch import NanWatch, NumericsLogger, PrecisionFallback

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


def watched(model, *callbacks, data=None, **options):
    """The folder of a run whose every step is sampled."""
    board = TensorBoardLogger(".", threading.current_thread().name)
    fit(model, data or batches(count=2), *callbacks or [NanWatch()], logger=board, log_every_n_steps=1, **options)
    return board.log_dir


def curves(folder, *prefixes):
    logged = events(folder)
    tags = [tag for tag in logged.Tags()["scalars"] if tag.startswith(prefixes)]
    return {tag: [event.value for event in logged.Scalars(tag)] for tag in tags}


def ours_in(root):
    """What can be reached from ``root`` and comes from this package, without going through classes or globals."""
    seen, waiting, found = set(), [root], []
    while waiting:
        obj = waiting.pop()
        if id(obj) in seen or isinstance(obj, type | types.ModuleType):
            continue
        seen.add(id(obj))
        is_function = isinstance(obj, types.FunctionType)
        if "lightning_nanwatch" in (obj.__code__.co_filename if is_function else type(obj).__module__):
            found.append(obj)
        waiting += [] if is_function else gc.get_referents(obj)
    return found


def saved(module, x=None):
    torch.save(module, file := io.BytesIO())
    assert b"nanwatch" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def operators(graph):
    return [str(node.target) for node in graph.nodes]


COPIES = {
    "deepcopy": lambda module, x: ours_in(copy.deepcopy(module)),
    "pickle": lambda module, x: b"nanwatch" in pickle.dumps(module),
    "save": lambda module, x: ours_in(saved(module)),
    "itself": lambda module, x: ours_in(module),
    "script": lambda module, x: [node.kind() for node in torch.jit.script(module).inlined_graph.nodes()],
    "trace": lambda module, x: [node.kind() for node in torch.jit.trace(module, x).inlined_graph.nodes()],
    "fx": lambda module, x: operators(torch.fx.symbolic_trace(module).graph),
    "export": lambda module, x: operators(torch.export.export(module, (x,)).graph),
    "strict export": lambda module, x: operators(torch.export.export(module, (x,), strict=True).graph),
}


@pytest.mark.parametrize("how", COPIES)
def test_a_sampled_step_copies_saves_and_traces_a_submodule_as_a_bare_step_does(how):
    class Copying(Toy):
        def loss(self, x, y):
            made.append(COPIES[how](self.body, x))
            return super().loss(x, y)

        def validation_step(self, batch, batch_idx):
            self.loss(*batch)

    made, options = [], {"validation": batches(count=1), "inference_mode": False}
    folder = watched(model := Copying(), data=batches(count=1), **options)
    assert_same(model.trainer, fit(Copying(), batches(count=1), **options))
    assert made[:2] == made[2:]
    assert curves(folder, "nanwatch.activation_max/body.0", "nanwatch.val_activation_max/body.0").keys() == {
        "nanwatch.activation_max/body.0",
        "nanwatch.val_activation_max/body.0",
    }


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.grow, self.other = nn.Linear(3, 3, bias=False), nn.Linear(3, 3)
        self.grow.weight.data = torch.eye(3) * 100

    def forward(self, x):
        return self.other((self.grow(x) / 1e4).sin())


def falls_back(model, *callbacks):
    """Whether the run went on in float16 with one layer in float32, and lost no step after that."""
    fallback = PrecisionFallback(to="layers", patience=1)
    finished = fit(
        model, batches(put(3e3), bad=range(2, 8)), fallback, *callbacks, **fp16(), logger=True, log_every_n_steps=2
    )
    updates = finished.optimizers[0].state[model.body[0].weight]["step"]
    return (finished.precision, len(fallback.state_dict()["layers"]), updates) == ("16-mixed", 1, 7)


def through_the_block(model, x, y):
    return F.mse_loss(model.body(model.block(x)), y)


@pytest.mark.parametrize("part", ["block", "block.grow"])
@pytest.mark.parametrize("how", COPIES)
def test_a_layer_that_fell_back_to_float32_is_copied_saved_and_traced_as_any_other(how, part):
    class Copying(Callback):
        def on_train_epoch_end(self, trainer, module):
            self.made = COPIES[how](module.get_submodule(part), torch.ones(2, 3))

    assert falls_back(Toy(through_the_block, block=Block), copying := Copying())
    assert copying.made == COPIES[how](Toy(block=Block).get_submodule(part), torch.ones(2, 3))
    assert not {"__call__", "_call_impl"} & vars(nn.Linear).keys()


@pytest.mark.parametrize("form", ["wrapped", "in place", "layer wrapped", "layer in place", "hooked", "whole"])
def test_the_layers_fallback_reaches_compiled_code(form):
    torch.compiler.reset()
    # Dynamo compiles no frame of a bare nn.Linear, and calls that an error under fullgraph.
    options = {"backend": "aot_eager", "fullgraph": form not in ("whole", "layer in place")}
    model = Toy(through_the_block, block=Block)
    if form == "hooked":
        model.block.grow.register_forward_hook(lambda module, inputs, output: output + 1)
    if form in ("wrapped", "hooked"):
        model.block = torch.compile(model.block, **options)
    elif form == "in place":
        model.block.compile(**options)
    elif form == "layer wrapped":
        model.block.grow = torch.compile(model.block.grow, **options)
    elif form == "layer in place":
        model.block.grow.compile(**options)
    assert falls_back(torch.compile(model, **options) if form == "whole" else model, NumericsLogger())


class OwnCall(nn.Linear):
    """As the layers of transformers have one, for checkpointing."""

    def __call__(self, x):
        return super().__call__(x)


def test_a_layer_with_a_call_of_its_own_compiles_whole_in_a_sampled_step():
    torch.compiler.reset()
    model = Toy(through_the_block, block=Block)
    model.block.grow = OwnCall(3, 3)
    model.block = torch.compile(model.block, backend="aot_eager", fullgraph=True)
    assert list(scalars(watched(model), "nanwatch.activation_max/body")) == [0, 1]


@pytest.mark.parametrize("reentrant", [True, False])
def test_the_layers_fallback_holds_in_a_recomputation(reentrant):
    def objective(model, x, y):
        return F.mse_loss(model.body(checkpoint(model.block, x.requires_grad_(), use_reentrant=reentrant)), y)

    assert falls_back(Toy(objective, block=Block), NumericsLogger())


def test_an_output_that_a_module_keeps_is_saved_in_silence():
    def objective(model, x, y):
        model.last = model.body(x)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            found.extend([*ours_in(model.last), *ours_in(saved(model.last))])
        return F.mse_loss(model.last, y)

    found = []
    folder = watched(model := Toy(objective))
    assert found + ours_in(model.last) == []
    assert list(scalars(folder, "nanwatch.gradient_max/body")) == [0, 1]


def faked(body, x):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        return body(mode.from_tensor(x))


def on_meta(body, x):
    weights = {name: param.to("meta") for name, param in body.named_parameters()}
    return func.functional_call(body, weights, x.to("meta"))


def ensemble(body, x):
    stacked = {name: torch.stack([param, param * 9]) for name, param in body.named_parameters()}
    return func.vmap(lambda weights: func.functional_call(body, weights, x))(stacked)


TRANSFORMS = {
    "vmap": lambda body, x: func.vmap(body)(x),
    "grad": lambda body, x: func.grad(lambda x: body(x).sum())(x),
    "jvp": lambda body, x: func.jvp(body, (x,), (x,)),
    "jacrev": lambda body, x: func.jacrev(body)(x),
    "hessian": lambda body, x: func.hessian(lambda x: body(x).sum())(x),
    "functionalize": lambda body, x: func.functionalize(body)(x),
    "make_fx": lambda body, x: make_fx(body)(x),
    "ensemble": ensemble,
    "fake": faked,
    "meta": on_meta,
}


class Attention(nn.Module):
    def forward(self, h):
        return (h @ h.mT if h.dim() > 1 else h.outer(h)).softmax(-1) @ h


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transformed_call_is_not_read(transform, capsys):
    def run(extra):
        model = Toy(lambda model, x, y: (extra(model.body, x * 50), F.mse_loss(model.body(x), y))[1])
        model.body.append(Attention())
        return curves(watched(model), "nanwatch.activation", "nanwatch.gradient", "nanwatch.attention")

    assert run(TRANSFORMS[transform]) == run(lambda body, x: None) != {}
    assert "NanWatch" not in capsys.readouterr().err


def test_batched_gradients_are_not_read(capsys):
    def objective(model, x, y, *, batched):
        output = model.body(x.requires_grad_())
        if batched:
            torch.autograd.grad(output, x, torch.ones(2, 6, 3), retain_graph=True, is_grads_batched=True)
        return F.mse_loss(output, y)

    one, other = (watched(Toy(functools.partial(objective, batched=batched))) for batched in (True, False))
    assert curves(one, "nanwatch.gradient") == curves(other, "nanwatch.gradient") != {}
    assert "NanWatch" not in capsys.readouterr().err


def test_selective_checkpointing_gets_its_own_results_back():
    def objective(model, x, y):
        contexts = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
        return F.mse_loss(checkpoint(model.body, x, use_reentrant=False, context_fn=contexts), y)

    def make():
        (model := Toy(objective)).body.append(Attention())
        return model

    watched(model := make())
    assert_same(model.trainer, fit(make(), batches(count=2)))


def test_a_teacher_that_the_step_copies_keeps_its_fused_path():
    def objective(model, x, y):
        tokens = model.body[0](x)[None]
        with torch.no_grad():
            targets.append(copy.deepcopy(model.encoder).eval()(tokens))
        return F.mse_loss(model.encoder(tokens), targets[-1])

    targets = []
    make = functools.partial(Toy, objective, encoder=lambda: nn.TransformerEncoderLayer(10, 2, 8, batch_first=True))
    folder = watched(make())
    fit(make(), batches(count=2))
    torch.testing.assert_close(targets[:2], targets[2:], rtol=0, atol=0)
    assert list(scalars(folder, "nanwatch/attention_logit")) == [0, 1]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_padded_encoder_is_read_in_validation_and_keeps_its_bits():
    class Encoding(Toy):
        def validation_step(self, batch, batch_idx):
            padding = torch.tensor([[False, False, True], [False, False, False]])
            outputs.append(self.encoder(self.body[0](batch[0]).view(2, 3, 10), src_key_padding_mask=padding))

    def make():
        return Encoding(
            encoder=lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(10, 2, 8, batch_first=True), 2)
        )

    outputs = []
    folder = watched(make(), validation=batches(count=1))
    fit(make(), batches(count=2), validation=batches(count=1))
    assert torch.equal(*outputs)
    assert curves(folder, "nanwatch.val_activation_max/encoder.layers.0")


@pytest.mark.parametrize("first_sampled", [1, 2])
@pytest.mark.parametrize(
    ("form", "extra"), [("wrapped", 0), ("in place", 0), ("broken", 0), ("hooked", 1), ("function", 1)]
)
def test_compiled_code_beside_watched_modules_is_compiled_at_most_once_more(form, extra, first_sampled):
    """Dynamo guards on the stack of function modes, and on ``nn.Module`` itself where a module has hooks."""

    def graphs(*callbacks):
        torch.compiler.reset()
        made, model = [], Toy(lambda model, x, y: F.mse_loss(model.body(call(x)), y), block=Block)
        options = {"backend": lambda graph, inputs: made.append(operators(graph.graph)) or graph}
        if form == "hooked":
            model.block.grow.register_forward_hook(lambda module, inputs, output: output + 1)
        elif form == "broken":
            model.block.grow.register_forward_hook(lambda *_: torch._dynamo.graph_break())
        if form == "in place":
            (call := model.block).compile(**options)
        elif form == "function":
            call = torch.compile(lambda x: model.block(x), **options)
        else:
            call = model.block = torch.compile(model.block, **options)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*global hooks")
            finished = fit(model, batches(count=8), *callbacks, logger=True, log_every_n_steps=first_sampled)
        return finished, made

    (with_us, ours), (without_us, bare) = graphs(NanWatch()), graphs()
    assert_same(with_us, without_us)
    assert len(bare) <= len(ours) <= len(bare) + extra
    assert {len(graph) for graph in ours} == {len(graph) for graph in bare}


def test_two_trainers_in_threads_see_only_their_own_calls_of_a_shared_module():
    shared, meeting, folders = nn.Identity(), threading.Barrier(2, timeout=60), {}

    def train(value):
        def objective(model, x, y):
            meeting.wait()
            model.shared(torch.full((3,), value))
            meeting.wait()
            return model.body(x).mean()

        folders[value] = watched(Toy(objective, shared=lambda: shared), NumericsLogger())

    threads = [threading.Thread(target=train, args=(value,)) for value in (2.0, 5.0)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    found = {value: scalars(folder, "nanwatch.activation_max/shared") for value, folder in folders.items()}
    assert found == {2: {0: 2, 1: 2}, 5: {0: 5, 1: 5}}
    assert vars(nn.Module)["_compiled_call_impl"] is None


def test_an_exception_leaves_torchs_classes_as_they_were():
    def objective(model, x, y):
        if model.global_step == 5:
            assert "__call__" in vars(nn.Linear)
            raise KeyError("the user's")
        return through_the_block(model, x, y)

    before = dict(vars(nn.Module)), dict(vars(nn.Linear))
    with pytest.raises(KeyError, match="the user's"):
        falls_back(Toy(objective, block=Block), NumericsLogger())
    for cls, table in zip((nn.Module, nn.Linear), before, strict=True):
        names = ("__call__", "_call_impl", "_compiled_call_impl")
        assert [vars(cls).get(name) for name in names] == [table.get(name) for name in names]
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_a_transformers_model_is_copied_and_saved_in_a_sampled_step():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=9, n_positions=4, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )

    def objective(model, x, y):
        found.extend([*ours_in(copy.deepcopy(model.gpt)), *ours_in(saved(model.gpt))])
        return model.gpt(ids := (y * 4).long(), labels=ids).loss

    found, make = [], functools.partial(Toy, objective, gpt=lambda: transformers.GPT2LMHeadModel(config))
    folder = watched(model := make())
    assert found == []
    assert_same(model.trainer, fit(make(), batches(count=2)))
    assert len(curves(folder, "nanwatch.gradient_max/gpt.lm_head", "nanwatch/attention_logit")) == 2
