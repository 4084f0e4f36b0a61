"""Distribution strategies across several processes on the loopback interface."""

from examples.multi_worker import find_free_addresses
from tests.support.clusters import run_collective_workers, start_tasks
from tests.support.subprocesses import wait_for_exit_code

JOB_ARGUMENTS = "-m", "tests.support.cluster_jobs"


def test_multi_worker_mirrored_strategy_matches_one_replica():
    assert run_collective_workers(*JOB_ARGUMENTS) == [0, 0]


def test_parameter_server_strategy_matches_one_replica():
    chief_address, *addresses = find_free_addresses(5)
    cluster = {"chief": [chief_address], "worker": addresses[:2], "ps": addresses[2:]}
    tasks = [(job, index) for job in cluster for index in range(len(cluster[job]))]
    with start_tasks(cluster, tasks, *JOB_ARGUMENTS) as (chief, *servers):
        assert wait_for_exit_code(chief) == 0
        assert [server.exitcode for server in servers] == [None] * 4
