"""``Incident``, which describes one fault and prints as its report, and the error that carries it."""

import dataclasses
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_nanwatch.base.source_edit import SourceEdit
from lightning_nanwatch.base.text import printable

KINDS = {
    "overflow": "overflow",
    "eps_underflow": "an eps that its dtype cannot hold",
    "probability_underflow": "a probability rounded to 0 or 1",
    "underflow": "a value rounded to zero",
    "domain": "an argument outside its domain",
    "division_by_zero": "division by zero",
    "empty_reduction": "a reduction over nothing",
    "masked_softmax": "a fully masked softmax",
    "masked_value_used": "arithmetic on a masked value",
    "singular_derivative": "a singular derivative",
    "discarded_branch": "0 x inf behind a mask",
    "ctc_lengths": "a CTC target too long for its input",
    "constant": "a non-finite constant",
    "bad_data": "bad data",
    "bad_state": "a bad value",
    "outside_torch": "a value computed outside torch",
    "not_reproduced": "a fault that did not recur",
    "spike": "far outside its recent range",
    "divergence": "a divergence",
    "outlier": "an outlier in the data",
    "unknown": "cause unknown",
}
NOT_REPLAYED = "some of the repeats were not replayed, but counted because their symptoms were the same"
WIDTH = 100  # of a report's prose
_PHASES = {
    "input": " in the batch",
    "parameter": " in a parameter",
    "buffer": " in the model's state",
    "forward": " in the forward pass",
    "backward": " in the backward pass",
    "optimizer": " in the optimizer",
    "setup": ", found before any harm",
}


@dataclass(frozen=True, kw_only=True)
class Incident:
    """One operator or tensor that has made steps fail (the culprit), the cause, and what was done about it.

    ``str(incident)`` is the report. Position fields (``step``, ``batch_idx``, ``samples``...) describe the first
    failure; ``count``, ``outcome`` and ``action`` follow the latest. What is unknown or does not apply is ``None`` or
    ``()``.
    """

    step: int  # global_step of the failed step
    stage: str = "train"  # or "validate", "test", "predict" or "sanity_check"
    rank: int | None = None  # the global rank on which the value first appeared
    ranks: int = 1  # how many the job has
    epoch: int | None = None
    batch_idx: int | None = None
    dataloader_idx: int | None = None
    host: str | None = None
    device: str | None = None
    symptom: str | None = None  # what the check saw, such as "NaN loss"
    phase: str = "unknown"  # or "input", "parameter", "buffer", "forward", "backward", "optimizer" or "setup"
    module: str | None = None  # the innermost, as named_modules() spells it
    op: str | None = None  # as it was written; for the backward pass, the one whose derivative failed
    file: str | None = None
    line: int | None = None
    source: str | None = None  # the text of that line, unless the file has been edited since it was imported
    caller: str | None = None  # "file:line" of the user's own code, when the culprit is in an installed library
    tensor: str | None = None  # the bad input, parameter or buffer, by path
    samples: tuple[int, ...] = ()  # the rows of the batch that are involved
    records: tuple[int | str, ...] = ()  # the sorted dataset indices, or id_key values, of this culprit's samples
    about_records: str | None = None  # where the first of them lies and what it holds, or why they cannot be named
    sample_values: str | None = None  # a few values of the first bad sample, by which it can be found
    onset: int | None = None  # for a divergence or an outlier, the step at which it began
    patch: str | None = None  # the stable form of the line, if a replay has confirmed one
    edits: tuple[SourceEdit, ...] = ()  # the same, as fixes.patch is made from it
    path: tuple[str, ...] = ()  # the operators that carried the value from its origin to the symptom
    kind: str = "unknown"  # a code for the cause: a key of KINDS
    outcome: str | None = None  # a code for what was done
    count: int = 1  # how often this culprit has caused a failure
    finite_in: tuple[str, ...] = ()  # the wider dtypes in which a replay of the step was finite
    fails_in: tuple[str, ...] = ()  # those in which it failed as well
    gone_in: tuple[str, ...] = ()  # those in which this fault was gone, and the step failed on another
    widened: tuple[str, ...] = ()  # the 16-bit submodules with which in float32 a replay was rid of this fault
    draw: str | None = None  # where the step takes the random numbers with which it fails, if others do not
    emptied_by: tuple[str, ...] = ()  # the fields of the batch that leave a reduction nothing
    cause: str | None = None
    advice: str | None = None
    action: str | None = None
    notes: tuple[str, ...] = ()  # further observations, and the limits of this diagnosis

    def __str__(self) -> str:
        lines = [printable(self.headline)]
        for label, section in self.sections().items():
            for index, line in enumerate(section):
                lines.append(f"  {'' if index else label:<8}" + printable(line, keep="\t"))
        return "\n".join(lines)

    @property
    def headline(self) -> str:
        stage = "" if self.stage == "train" else f" ({self.stage})"
        repeats = f" ({self.count} times)" if self.count > 1 else ""
        cause = KINDS.get(self.kind, self.kind)
        if self.onset is None:
            cause += _PHASES.get(self.phase, "")
        elif self.onset != self.step:
            cause += f", from step {self.onset}"
        return f"{self.symptom or 'Fault'} at step {self.step}{stage}: {cause}{repeats}."

    @property
    def culprit(self) -> str:
        if self.kind == "outlier" and self.tensor is None:
            return "the batch"
        module = "the model" if self.module == "" else self.module
        return printable(", ".join(filter(None, [self.tensor or module, self.op]))) or "unknown"

    @property
    def cured_in(self) -> tuple[str, ...]:
        """The wider dtypes that remove this fault, whether or not the step has another."""
        return (*self.finite_in, *self.gone_in)

    @property
    def is_of_precision(self) -> bool:
        return bool(self.cured_in or self.widened)

    @property
    def ends_the_run(self) -> bool:
        return self.outcome in ("raised", "stopped")

    @property
    def key(self) -> tuple[object, ...]:
        """Incidents with equal keys have one culprit, and are folded."""
        unplaced = self.symptom if self.phase in ("unknown", "parameter") else None
        unplaced = f"{self.host} {self.device} {self.rank}" if self.kind == "not_reproduced" else unplaced
        file = self.file and os.path.basename(self.file)  # all that a checkpoint keeps
        return self.stage, self.phase, self.kind, self.module, self.op, file, self.line, self.tensor, unplaced

    def sections(self) -> dict[str, list[str]]:
        where = [self.culprit]  # locations are never wrapped, so that terminals and editors can follow them
        if self.file:
            where.append(f"{self.file}:{self.line}   {self.source or ''}".rstrip())
        if self.caller:
            where.append(f"called from {self.caller}")
        tried = [f"is finite in {listed(self.finite_in)}"] if self.finite_in else []
        tried += [f"is rid of this fault in {listed(self.gone_in)}, but has another"] if self.gone_in else []
        tried += [f"is rid of this fault with {listed(self.widened, most=3)} in float32"] if self.widened else []
        tried += ["is rid of this fault with other random numbers"] if self.draw else []
        tried += [f"fails in {listed(self.fails_in)} too"] if self.fails_in else []
        notes = list(self.notes)
        if self.kind == "not_reproduced" and self.count > 1 and self.device:
            notes.append(f"all {self.count} were on this one device, which is how faulty hardware looks")
        return {
            "where": where,
            "batch": _wrap(self._position()),
            "records": _wrap(listed(list(map(repr, self.records)), most=12), self.about_records),
            "values": _wrap(self.sample_values),
            "what": _wrap(self.cause),
            "draw": _wrap(self.draw),
            "path": _wrap(" -> ".join(self.path)),
            "tried": _wrap("the same step " + ", and ".join(tried) if tried else None),
            "note": _wrap(*notes),
            "fix": _wrap(self.advice),
            "patch": self.patch.splitlines() if self.patch else [],
            "done": _wrap(self.action),
        }

    def _position(self) -> str:
        fields = {"epoch": self.epoch, "batch": self.batch_idx, "dataloader": self.dataloader_idx or None}
        parts = [f"{name} {value}" for name, value in fields.items() if value is not None]
        if self.samples:
            parts.append(("row " if len(self.samples) == 1 else "rows ") + listed(self.samples))
        if self.rank is not None and self.ranks > 1:
            parts.append(f"rank {self.rank}")
        if self.device and self.kind == "not_reproduced":
            parts.append(f"on {self.device} of {self.host}" if self.host else f"on {self.device}")
        return ", ".join(parts)


class NonFiniteError(RuntimeError):
    """Training cannot go on. The message is the report, and ``incident`` holds its fields."""

    def __init__(self, incident: Incident) -> None:
        super().__init__(str(incident))
        self.incident = incident

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.incident,)


to_primitives: Callable[[Incident], dict[str, Any]] = dataclasses.asdict


def from_primitives(stored: Mapping[str, Any]) -> Incident:
    """The inverse of ``to_primitives``, also after a trip through JSON."""
    known = {field.name for field in dataclasses.fields(Incident)}
    fields: Any = {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}
    fields["edits"] = tuple(SourceEdit(**edit) for edit in fields.get("edits", ()))
    return Incident(**{name: value for name, value in fields.items() if name in known})


def listed(items: Sequence[object], most: int = 8) -> str:
    """Items as a sentence lists them: ``1, 2 and 3``, or ``0, 1 and 18 more``."""
    words = [str(item) for item in items[:most]]
    if len(items) > most:
        words.append(f"{len(items) - most} more")
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _wrap(*paragraphs: str | None) -> list[str]:
    wrapper = textwrap.TextWrapper(WIDTH, break_long_words=False, break_on_hyphens=False)
    return [line for paragraph in paragraphs for line in wrapper.wrap(paragraph or "")]
