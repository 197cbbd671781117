"""Builds the native modules with CMake and ninja. Metadata is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_namespace_packages, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py


def find_nvcc() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return shutil.which(os.environ.get("CUDACXX", "nvcc")) or shutil.which(toolkit / "bin" / "nvcc")


class CMakeBuild(build_ext):
    def run(self) -> None:
        wanted = os.environ.get("HOPGT_CUDA")  # 1 requires the CUDA module, and 0 skips it.
        nvcc = None if wanted == "0" else find_nvcc()
        if wanted == "1" and not nvcc:
            sys.exit("HOPGT_CUDA=1, but there is no nvcc on the PATH or under CUDA_HOME")
        if nvcc:
            try:
                return self.cmake("-DHOPGT_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={nvcc}")
            except subprocess.CalledProcessError:
                if wanted == "1":
                    raise
                self.warn(f"the build failed with {nvcc}; building without the CUDA module")
        # One left by an earlier build would no longer match its callers.
        Path(self.get_ext_fullpath("hopgt._native.cuda")).unlink(missing_ok=True)
        self.cmake("-DHOPGT_CUDA=OFF")

    def cmake(self, *settings: str) -> None:
        output = Path(self.get_ext_fullpath(self.extensions[0].name)).resolve().parent
        options = [
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *settings,
        ]
        # An earlier build's cache names its own ninja and pybind11, which pip has since deleted.
        configure = ["cmake", "--fresh", "-S.", "-B", self.build_temp, "-GNinja"]
        subprocess.run([*configure, *options], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


class FreshCopy(build_py):
    def run(self) -> None:
        """An earlier build's copy may hold modules that have since moved, and would ship them."""
        shutil.rmtree(Path(self.build_lib, "hopgt"), ignore_errors=True)
        super().run()


kernels = [
    "hopgt.kernels",
    *(
        f"hopgt.kernels.{name}"
        for name in find_namespace_packages("kernels", exclude=["*__pycache__"])
    ),
]
setup(
    # A top-level `kernels` would collide with Hugging Face's package of that name.
    packages=[*find_packages(include=["hopgt", "hopgt.*"]), *kernels],
    package_dir={"hopgt": "hopgt", "hopgt.kernels": "kernels"},
    ext_modules=[Extension("hopgt._native.baseline", sources=[])],
    cmdclass={"build_ext": CMakeBuild, "build_py": FreshCopy},
)
