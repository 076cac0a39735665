"""Explain a step that raises on finite values: a distribution, a factorisation or a kernel refuses its argument.

Any other exception is a mistake in the code, or the user's own wish to stop, and none of our business.
"""

import traceback
from dataclasses import replace

import torch

from lightning_nanwatch.base import errors
from lightning_nanwatch.diagnosis import causes
from lightning_nanwatch.diagnosis.causes import Explanation
from lightning_nanwatch.diagnosis.diagnose import Diagnosis, FindKnown, fix_line
from lightning_nanwatch.diagnosis.graph import Lineage, Value
from lightning_nanwatch.diagnosis.replay_protocol import Replay
from lightning_nanwatch.diagnosis.source_location import package_of
from lightning_nanwatch.diagnosis.tracer import Tracer
from lightning_nanwatch.diagnosis.wider_dtypes import try_wider_dtypes
from lightning_nanwatch.incident import Incident, listed

_JITTER = "add a small multiple of the identity to the matrix, and compute it in float64; or use pinv or lstsq"


def diagnose_refusal(replay: Replay, error: Exception, blank: Incident, known: FindKnown) -> Diagnosis | None:
    """On one rank. ``None`` unless a replay raises again, and for the values of a tensor."""
    outcome = replay.run(looking_for="exception", observer=(tracer := Tracer(replay.module)))
    test, distribution = tracer.last_test, _distribution_in(error)
    is_of_values = tracer.was_refused or distribution is not None or isinstance(error, torch.linalg.LinAlgError)
    is_repeated = (outcome.error or "").startswith(type(error).__name__) and not tracer.failure
    if not is_of_values or not is_repeated or test is None or (site := test.site) is None:
        return None
    op, wants = distribution or (site.op, None)
    explanation = _explain(test, op, wants, error)
    incident = replace(
        blank,
        batch_idx=replay.batch_indices[test.micro_batch],
        phase=test.phase,
        op=op,
        **{name: getattr(site, name) for name in ("module", "file", "line", "source", "caller")},
        kind=explanation.kind,
        cause=f"{explanation.cause}. Inputs: {'; '.join(map(str, test.operands[:4]))}",
        advice=explanation.advice,
    )
    if (earlier := known(incident)) is None or earlier.is_of_precision:
        incident = try_wider_dtypes(replay, incident, causes.coarsest_dtype(test))
    lineage = Lineage.joined(test.lineages)
    draws = (*sorted(lineage.draws, key=str), *tracer.host_draws.found.values())
    return Diagnosis(replace(incident, advice=fix_line(incident)), (), not lineage.from_weights, draws)


def _explain(test: Value, op: str, wants: str | None, error: Exception) -> Explanation:
    refusal = f"{op} refuses its argument, which is finite: {wants or errors.describe(error)}"
    lineage = Lineage.joined(test.lineages)
    if lineage.fields and not lineage.from_weights:
        refusal += f". It is computed from {listed(sorted(lineage.fields), most=3)}, and from no weight"
    if isinstance(error, torch.linalg.LinAlgError) or "PositiveDefinite" in (wants or ""):
        return Explanation("domain", refusal, _JITTER)
    if rounded := causes.rounded_to_zero(test):
        advice = "give that value a floor, as in exp(x.clamp(min=-15)) or softplus(x) + 1e-6, and scale the inputs"
        return Explanation("underflow", f"{refusal}; {rounded}", advice)
    source = test.lineages[0].maker if len(test.lineages) == 1 else None
    advice = f"check {source or 'the formula or the data behind it'}, so that the argument stays in that range"
    return Explanation("domain", refusal, advice)


def _distribution_in(error: Exception) -> tuple[str, str] | None:
    """The class that has found its argument invalid, and what it asks for."""
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    scope = frame.f_locals
    if not package_of(frame).startswith("torch.distributions") or not isinstance(error, ValueError):
        return None
    if "valid" not in scope:  # it has raised for a shape
        return None
    wanted = repr(scope.get("constraint", scope.get("support"))).partition("\n")[0]
    wanted = wanted.partition("(")[0] if "tensor" in wanted else wanted
    return type(scope.get("self")).__name__, f"its {scope.get('param', 'sample')} has to satisfy {wanted}"
