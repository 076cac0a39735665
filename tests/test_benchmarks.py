"""The benchmarks of step time still run. Their figures are not looked at."""

from pathlib import Path

import forks
import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.parametrize(
    ("script", "arguments"), [("step_time.py", ["small", "2"]), ("repair.py", ["2", "--workload", "small"])]
)
def test_a_benchmark_gives_a_line_for_each_contender(script, arguments):
    run = forks.run(BENCHMARKS / script, *arguments)
    assert run.returncode == 0, run.stderr
    assert {"bare", "OperatorRepair", "NanWatch"} <= {line.split()[0] for line in run.stdout.splitlines()}
