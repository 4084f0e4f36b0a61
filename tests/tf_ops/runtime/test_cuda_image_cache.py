"""Compiled CUDA kernels are stored on disk, so a second process does not compile them."""

from tests.support.subprocesses import run_python

# The driver is the emulator, and the compiler is the real NVRTC.
PROGRAM = """
import os, sys
from unittest import mock
import tensorflow as tf, tf_ops
from tests import cuda_emulator
from tf_ops._runtime import cuda, nvrtc

os.environ["KERAS_OPT_CACHE_DIR"] = sys.argv[1]
with (
    cuda_emulator.run_on_emulator(nvrtc=nvrtc.find_nvrtc(), capability=80),
    mock.patch.object(cuda, "list_gpus", lambda: ["CPU:0"]),
    mock.patch.object(cuda, "_self_tests", []),
):
    tf_ops.global_norm([tf.ones([3])])
"""


def test_second_process_reuses_intact_images_and_replaces_a_damaged_one(tmp_path):
    cache_directory = tmp_path / "cache"

    def run_process():
        run_python("-c", PROGRAM, cache_directory)
        return {path: (path.stat().st_ino, path.read_bytes()) for path in cache_directory.iterdir()}

    before = run_process()
    damaged_path, *intact_paths = before
    assert intact_paths
    assert all(b"\x7fELF" in contents for _, contents in before.values())
    damaged_path.write_bytes(before[damaged_path][1][:-100])
    after = run_process()
    assert after.keys() == before.keys()
    # A process that compiles an image renames a new file over the old one.
    assert all(after[path] == before[path] for path in intact_paths)
    assert after[damaged_path][1] == before[damaged_path][1]
