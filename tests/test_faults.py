import pytest
from faults import STORES, fault_run


@pytest.mark.slow
@pytest.mark.parametrize("kind", STORES)
def test_no_kill_loses_or_doubles_anything(kind, database):
    url, process = database(kind)
    result = fault_run(url, process, rollouts=300, kills=4, seed=1)
    assert {"server", "agl run", *(["database"] if process else [])} <= result["kills"].keys()
    assert (result["ended_once"], result["spans_lost"]) == (300, 0)
