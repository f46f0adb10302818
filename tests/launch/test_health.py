"""Finding bad nodes from what doctors say, or fail to say."""

import math

from hypothesis import given
from hypothesis import strategies as st

from mlhpc.launch.supervisor.health import Visit, check


def doctors(faults, rounds):
    """A node that is cut off passes alone; one that hangs does not."""

    def visit(group):
        kinds = {faults.get(host) for host in group}
        if "hangs" in kinds or ("cut off" in kinds and len(group) > 1):
            return Visit(None, "no answer")
        slow = [host for host in group if faults.get(host) == "slow"]
        checks = [
            {"name": "compute", "status": "fail", "detail": f"{host} is slow", "exclude": [host]} for host in slow
        ]
        return Visit({"ok": not slow, "exclude": slow, "clock_skew_seconds": len(group), "checks": checks})

    def examine(groups):
        rounds.append(groups)
        return list(map(visit, groups))

    return examine


def checked(count, faults, needed):
    rounds, hosts = [], [f"n{number}" for number in range(count)]
    return check(hosts, needed, doctors(faults, rounds), [].append), rounds


@given(st.integers(2, 200), st.data())
def test_just_the_bad_nodes_are_left_out_in_a_few_rounds(count, data):
    kinds = st.sampled_from(["slow", "hangs", "cut off"] if count > 2 else ["slow", "hangs"])
    names = st.sampled_from([f"n{number}" for number in range(count)])
    faults = data.draw(st.dictionaries(names, kinds, max_size=min(4, max(1, (count - 1) // 2))))
    found, rounds = checked(count, faults, count - len(faults))
    assert found.excluded.keys() == faults.keys() and len(found.good) == count - len(faults)
    assert all(found.excluded[host] == f"compute: {host} is slow" for host in faults if faults[host] == "slow")
    assert found.document()["ok"] and found.document()["clock_skew_seconds"] == len(found.good)
    assert len(rounds) <= 6


def test_a_hung_node_among_thousands_takes_few_steps():
    found, rounds = checked(4096, {"n1234": "hangs"}, 4000)
    assert list(found.excluded) == ["n1234"] and sum(map(len, rounds)) <= 2 * math.isqrt(4096) + 2


def test_a_doctor_that_fails_everywhere_is_not_tried_on_each_node():
    found, rounds = checked(1000, {f"n{number}": "hangs" for number in range(1000)}, 990)
    assert not found.excluded and found.last.answer is None and sum(map(len, rounds)) < 200
