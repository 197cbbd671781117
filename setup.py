"""Builds the native modules with CMake and ninja. Metadata is in pyproject.toml."""

import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def run(self) -> None:
        output = Path(self.get_ext_fullpath(self.extensions[0].name)).resolve().parent
        options = [
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        ]
        subprocess.run(["cmake", "-S.", "-B", self.build_temp, "-GNinja", *options], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


setup(
    # A top-level `kernels` would collide with Hugging Face's package of that name.
    packages=[*find_packages(include=["hopgt", "hopgt.*"]), "hopgt.kernels"],
    package_dir={"hopgt": "hopgt", "hopgt.kernels": "kernels"},
    ext_modules=[Extension("hopgt._native.baseline", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
