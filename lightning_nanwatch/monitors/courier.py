"""Hold a logged step's small tensors on their devices, and bring all of them to the host at once."""

from collections.abc import Callable, Sequence
from itertools import islice

from torch import Tensor

from lightning_nanwatch.monitors.pooling import Attempt
from lightning_nanwatch.numerics.reading import Reading
from lightning_nanwatch.numerics.transfer import to_host

MOST_BYTES = 32 * 2**20
"""When more than this is waiting, as in a long accumulation, it does not wait for the end of the step."""


class Courier:
    def __init__(self) -> None:
        self._parcels: list[tuple[Sequence[Tensor], Attempt, Callable[[list[Tensor]], None]]] = []
        self._bytes = 0

    def send(self, tensors: Sequence[Tensor], attempt: Attempt, receive: Callable[[list[Tensor]], None]) -> None:
        """``receive`` will be attempted with the tensors on the host. They must not change before that."""
        self._parcels.append((tensors, attempt, receive))
        self._bytes += sum(each.nbytes for each in tensors)
        if self._bytes > MOST_BYTES:
            self.deliver()

    def send_readings(
        self, readings: Sequence[tuple[int, Reading]], attempt: Attempt, receive: Callable[..., None]
    ) -> None:
        distinct = {id(reading): reading for _, reading in readings}

        def unpack(tensors: list[Tensor]) -> None:
            rest = iter(tensors)
            arrived = {key: each.arrived(list(islice(rest, len(each.tensors)))) for key, each in distinct.items()}
            receive([(layer, arrived[id(reading)]) for layer, reading in readings])

        if readings:
            self.send([tensor for each in distinct.values() for tensor in each.tensors], attempt, unpack)

    def deliver(self) -> None:
        parcels, self._parcels, self._bytes = self._parcels, [], 0
        arrived = iter(to_host([tensor for tensors, _, _ in parcels for tensor in tensors]))
        for tensors, attempt, receive in parcels:
            attempt(receive, list(islice(arrived, len(tensors))))
