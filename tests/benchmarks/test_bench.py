import pytest

from rotadj_harness._results.rows import TIMED


class Replay:
    """A clock that moves on by the harness's samples. pytest-benchmark cannot interleave."""

    now = 0.0

    @classmethod
    def read(cls):
        return cls.now

    @classmethod
    def advance(cls, samples):
        cls.now += next(samples)


@pytest.mark.benchmark(timer=Replay.read)
def test_speed(benchmark, measure, workload, contender):
    row, samples = measure(workload)[contender]
    if row.status == "skip":
        pytest.skip(row.detail)
    assert row.status in TIMED, row.detail
    benchmark.group = str(workload.setting)
    benchmark.extra_info.update(backend=row.backend, status=row.status, error=row.error)
    benchmark.pedantic(Replay.advance, (iter(samples),), rounds=len(samples))
