"""Starts the tasks of a TensorFlow cluster on the loopback interface."""

import contextlib
import json
import subprocess
import sys

from examples.multi_worker import find_free_addresses
from tests.support.subprocesses import TIMEOUT_SECONDS, create_environment, start_python


def _format_config(cluster, job, index):
    return json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})


@contextlib.contextmanager
def start_tasks(cluster, tasks, *arguments, **variables):
    """Yields a forked process that runs `python *arguments` for each (job, index) in `tasks`."""
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                start_python(*arguments, TF_CONFIG=_format_config(cluster, *task), **variables)
            )
            for task in tasks
        ]


def run_collective_workers(*arguments, **variables):
    """Runs `python *arguments` as two workers, and returns their exit codes.

    They are new interpreters. A forked process exits without finalization, which its peer could
    report as a failure.
    """
    cluster = {"worker": find_free_addresses(2)}
    command = [sys.executable, *map(str, arguments)]
    with contextlib.ExitStack() as stack:
        workers = []
        for index in range(2):
            config = _format_config(cluster, "worker", index)
            environment = create_environment(TF_CONFIG=config, **variables)
            workers.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(workers[-1].kill)
        return [worker.wait(TIMEOUT_SECONDS) for worker in workers]
