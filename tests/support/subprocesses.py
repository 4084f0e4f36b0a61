"""Runs Python programs in subprocesses.

A new interpreter takes about five seconds to import TensorFlow and Keras. `start_python` and
`run_python` fork a server that has imported both, but has run no op and has not imported this
project. Use `subprocess` with `create_environment` for a program that sets a variable which is read
at import, or that needs the interpreter's finalization, as the workers of a collective do.
"""

import contextlib
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 300

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tensorflow", "keras", "pytest"])


def create_environment(**variables):
    """Returns `os.environ` plus `variables`, with this checkout first on `PYTHONPATH`."""
    search_path = filter(None, [str(REPOSITORY_ROOT), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(search_path), **variables}


def _run_program(arguments, cwd, environment, stdout_path):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    if stdout_path:
        os.dup2(os.open(stdout_path, os.O_WRONLY), sys.stdout.fileno())
    match arguments:
        case ["-m", module_name, *_]:
            sys.argv = arguments[1:]
            runpy.run_module(module_name, run_name="__main__", alter_sys=True)
        case ["-c", source, *program_arguments]:
            sys.argv = ["-c", *program_arguments]
            exec(source, {"__name__": "__main__"})
        case [path, *_]:
            sys.argv = arguments
            runpy.run_path(os.path.abspath(path), run_name="__main__")


@contextlib.contextmanager
def start_python(*arguments, cwd=REPOSITORY_ROOT, stdout_path=None, **variables):
    """Yields the `multiprocessing.Process` of `python *arguments`, and kills it on exit."""
    process = _CONTEXT.Process(
        target=_run_program,
        args=(list(map(str, arguments)), cwd, create_environment(**variables), stdout_path),
    )
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def wait_for_exit_code(process):
    """Returns the exit code of `process`, or None if it still runs after `TIMEOUT_SECONDS`."""
    process.join(TIMEOUT_SECONDS)
    return process.exitcode


def run_python(*arguments, **options):
    """Runs `python *arguments`, asserts that it succeeds, and returns its stdout."""
    with (
        tempfile.NamedTemporaryFile("r") as stdout,
        start_python(*arguments, stdout_path=stdout.name, **options) as process,
    ):
        exit_code = wait_for_exit_code(process)
        output = stdout.read()
    assert exit_code == 0, f"The exit code is {exit_code}. Output:\n{output}"
    return output


def call_with_thread_count(function, thread_count):
    """Returns `str(function())` from a process that has `thread_count` intra-op threads."""
    program = f"""if True:
        import tensorflow as tf
        tf.config.threading.set_intra_op_parallelism_threads({thread_count})
        from {function.__module__} import {function.__name__} as function
        print(function(), end="")"""
    return run_python("-c", program)
