"""Compilation of the CUDA kernels with the real NVRTC."""

import os
import re

import pytest
import tensorflow as tf

import tf_ops
from tests import cuda_emulator
from tests.support.cuda_cases import CLIP_CASES, RULE_CASE_NAMES, STEP_CASES
from tf_ops._runtime.nvrtc import find_nvrtc

# Together, these two lists of cases compile every source file, update rule and pass.
SM_80_CASES = *RULE_CASE_NAMES, "lamb", "lazy int8 with an average", "float16 bounds"
SM_90_CASES = "recipe", "sparse", "accumulated and averaged float16", "all axes", "update backward"
SM_90_CASES += "row-wise", "row-wise sparse"


def compile_images(run_case, capability, output_directory):
    """Returns NVRTC's images of the kernels that `run_case` launches, for a compute capability."""
    save_images = cuda_emulator.load_library().emulator_save_images
    save_images(os.fsencode(output_directory / "previous"))
    with tf.device("CPU"), cuda_emulator.run_on_emulator(nvrtc=find_nvrtc(), capability=capability):
        run_case()
    save_images(os.fsencode(output_directory / "image"))
    return [path.read_bytes() for path in output_directory.glob("image*")]


@pytest.mark.parametrize(("capability", "case_names"), [(80, SM_80_CASES), (90, SM_90_CASES)])
def test_kernels_compile_to_cubin(capability, case_names, tmp_path):
    images = compile_images(
        lambda: [(STEP_CASES | CLIP_CASES)[name]() for name in case_names], capability, tmp_path
    )
    assert len(images) > len(case_names)
    for image in images:
        assert image.startswith(b"\x7fELF")
        # These bytes are in `e_flags` of the ELF header.
        assert capability in image[48:50]


def test_float32_adam_ptx_is_vectorized_without_fma_or_approximation(tmp_path):
    def run_adam():
        var, m, v = (tf.Variable([1.0]) for _ in range(3))
        tf_ops.apply_adam(var, m, v, 0.5, 0.5, 0.1, 0.9, 0.9, 1e-3, [1.0])

    # For a GPU newer than NVRTC supports, the image is PTX text.
    (ptx,) = (x.decode() for x in compile_images(run_adam, 990, tmp_path) if b"RunChunks" in x)
    # Each thread moves two 16-byte vectors of each array.
    assert len(re.findall(r"ld\.global\.v4\.[bf]32", ptx)) == 2 * 4
    assert len(re.findall(r"st\.global\.v4\.b32", ptx)) == 2 * 3
    assert ".local" not in ptx
    assert not re.search(r"fma\.rn\.(ftz\.)?f32|\.approx", ptx)
