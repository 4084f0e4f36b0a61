"""The NVRTC library that is selected matches TensorFlow's CUDA version."""

import importlib.metadata
import re
import sys

import pytest
import tensorflow as tf

from tf_ops._runtime import nvrtc

WHEEL_LIBRARIES = {
    12: "nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
    13: "nvidia/cu13/lib/libnvrtc.so.13",
}


@pytest.fixture
def site_packages(tmp_path, monkeypatch):
    """An empty directory that is both the import path and TensorFlow's include directory."""
    monkeypatch.setattr(tf.sysconfig, "get_include", lambda: str(tmp_path))
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    return tmp_path


def write_file(path, text=""):
    path.parent.mkdir(parents=True)
    path.write_text(text)


def write_cuda_config(directory, version):
    header = directory / "third_party/gpus/cuda/cuda_config.h"
    write_file(header, f'#define TF_CUDART_VERSION "{version}"\n')


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="TensorFlow has no CUDA version.")
def test_major_version_matches_and_cuda_extra(monkeypatch):
    monkeypatch.setattr(nvrtc, "_DEFAULT_CUDA_MAJOR_VERSION", None)
    distribution_name = "tf-nightly" if "dev" in tf.version.VERSION else "tensorflow"
    requirements = " ".join(importlib.metadata.requires(distribution_name))
    expected = re.search(r"nvidia-cuda-nvrtc[^;]*[>=]=(\d+)", requirements)[1]
    assert nvrtc.get_cuda_major_version() == int(expected)


@pytest.mark.parametrize("version", WHEEL_LIBRARIES)
def test_wheel_of_same_major_version_is_selected(site_packages, version):
    write_cuda_config(site_packages, version)
    for library in WHEEL_LIBRARIES.values():
        write_file(site_packages / library)
    assert nvrtc.find_nvrtc() == str(site_packages / WHEEL_LIBRARIES[version])


def test_soname_is_returned_without_matching_wheel(site_packages):
    write_cuda_config(site_packages, 13)
    write_file(site_packages / WHEEL_LIBRARIES[12])
    assert nvrtc.find_nvrtc() == "libnvrtc.so.13"


@pytest.mark.parametrize("has_header", [False, True])
def test_build_without_cuda_gets_default_version(site_packages, has_header):
    if has_header:
        write_cuda_config(site_packages, "")
    assert nvrtc.find_nvrtc() == "libnvrtc.so.12"
