"""Whatever a replay does inside the sandbox, the run is afterwards as it was.

It also makes room on an accelerator, so that a replay needs no more memory there than the step did.
"""

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from lightning_nanwatch.base import memory, torch_internals
from lightning_nanwatch.base.optimizers import hold_schedulers, parameters_in
from lightning_nanwatch.base.patches import Patches, shared
from lightning_nanwatch.base.rng import RngState
from lightning_nanwatch.replay.device_asserts import HostSideAsserts
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.state.host_copies import HostCopy
from lightning_nanwatch.state.mutable_state import MutableStateTracker
from lightning_nanwatch.state.undo_point import UndoPoint
from lightning_nanwatch.state.write_journal import WriteJournal

_WORTH_MOVING = 2**16  # bytes


class Sandbox:
    def __init__(self, loop: Loop, tracker: MutableStateTracker) -> None:
        # A sharded model frees and refills the storages of its gathered weights, which must not be put back.
        shards = (part for param in tracker.parameters.values() for part in torch_internals.parts_of(param))
        only = {shard.untyped_storage().data_ptr() for shard in shards} if loop.traits.shards_the_model else None
        self.journal = WriteJournal(only)
        """To be active while the step runs."""
        self.written: frozenset[str] = frozenset()
        """Afterwards, the parameters that the step wrote."""
        self._loop, self._tracker = loop, tracker

    @contextlib.contextmanager
    def entered(self, recorded: UndoPoint, weights: Mapping[Tensor, Tensor]) -> Iterator[Patches]:
        """``recorded`` will be restored inside. ``weights`` are other values for parameters and buffers."""
        loop, module = self._loop, self._loop.module
        groups = [group for optimizer in loop.optimizers for group in optimizer.param_groups]
        now = self._tracker.undo_point(loop.logged_tables() + groups, whole=True)
        owned = [parameter for optimizer in loop.optimizers for parameter in parameters_in(optimizer)]
        parameters = [param for param in {*module.parameters(), *owned} if not torch.nn.parameter.is_lazy(param)]
        with Patches() as patches:
            patches.callback(RngState(loop.ranks.device, *self._tracker.devices).restore)
            patches.callback(now.restore)
            # The step may have unbound things that the recorded state brings back, and that the replay then changes.
            patches.callback(recorded.retake().restore)
            is_usual = not (loop.traits.shards_the_model or loop.traits.keeps_update or loop.traits.keeps_weights)
            _stash_gradients(patches, parameters, may_move=is_usual)
            _swap_in_weights(patches, [*parameters, *module.buffers()], weights)
            patches.callback(_restore_parameters, [(param, param.data, param.requires_grad) for param in parameters])
            patches.callback(self.journal.undo)
            addresses = {name: _address(parameter) for name, parameter in module.named_parameters()}
            patches.callback(self._note_written, addresses)
            hold_schedulers(patches, loop.schedulers)
            patches.enter_context(shared("replay", quiet_and_eager()))
            if self._tracker.devices or loop.ranks.device.type != "cpu":
                patches.enter_context(HostSideAsserts())
            yield patches

    def _note_written(self, addresses: dict[str, int | None]) -> None:
        written = self.journal.addresses
        self.written = frozenset(
            name
            for name, parameter in self._loop.module.named_parameters()
            if addresses.get(name) in written or addresses.get(name) != _address(parameter)
        )


@contextlib.contextmanager
def quiet_and_eager() -> Iterator[None]:
    # One call of a compiled function under a dispatch mode would turn its compilation off for good.
    with torch.compiler.set_stance("force_eager"), torch.autograd.set_detect_anomaly(False):
        with torch_internals.dispatch_flags_kept(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield


def _swap_in_weights(patches: Patches, tensors: Sequence[Tensor], weights: Mapping[Tensor, Tensor]) -> None:
    """Until ``patches`` close, the tensors have these values. Those on the host take turns in the same memory."""
    for tensor in filter(weights.__contains__, tensors):
        if weights[tensor].device == tensor.device:
            patches.callback(setattr, tensor, "data", tensor.data)
            tensor.data = weights[tensor]
        else:
            patches.callback(HostCopy.of(tensor).write_to, tensor)
            HostCopy((weights[tensor],)).write_to(tensor)


def _stash_gradients(patches: Patches, parameters: Sequence[Tensor], *, may_move: bool) -> None:
    """Until ``patches`` close, the parameters have none. Where two sets might not fit, they wait on the host."""
    sizes: dict[torch.device, int] = {}
    for param in filter(_can_move, parameters) if may_move else ():
        sizes[param.device] = sizes.get(param.device, 0) + param.nbytes
    full = {device for device, size in sizes.items() if not memory.has_room_beside_a_step(device, size)}
    if full and sum(sizes[device] for device in full) > memory.free_host_bytes() / 2:
        full = set()
    kept: list[tuple[Tensor, Tensor | None, weakref.ref[Tensor] | None]] = []
    patches.callback(_restore_gradients, kept)
    for param in parameters:
        if param.device in full and param.grad is not None and _can_move(param):
            kept.append((param, param.grad.cpu(), weakref.ref(param.grad)))
        else:
            kept.append((param, param.grad, None))
        param.grad = None


def _can_move(parameter: Tensor) -> bool:
    """A view of DDP's bucket would free nothing, and has to stay one."""
    gradient = parameter.grad
    if type(gradient) is not Tensor or gradient.is_cpu or gradient.layout != torch.strided or gradient.requires_grad:
        return False
    return _WORTH_MOVING <= gradient.nbytes == gradient.untyped_storage().nbytes()


def _restore_gradients(kept: list[tuple[Tensor, Tensor | None, "weakref.ref[Tensor] | None"]]) -> None:
    for parameter, _, _ in kept:
        parameter.grad = None
    for parameter, gradient, original in kept:
        if original is not None and gradient is not None:
            held_by_another = original()
            gradient = gradient.to(parameter.device) if held_by_another is None else held_by_another
        parameter.grad = gradient


def _address(parameter: Tensor) -> int | None:
    plain = type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided
    return parameter.untyped_storage().data_ptr() if plain else None


def _restore_parameters(parameters: list[tuple[Tensor, Tensor, bool]]) -> None:
    for parameter, data, requires_grad in parameters:
        if _address(parameter) is not None and not parameter.is_set_to(data):
            parameter.data = data
        parameter.requires_grad = requires_grad
