"""Builds the two C libraries."""

from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError

EXACT = ["-O3", "-ffp-contract=off"]  # A fused multiply-add would round otherwise than NumPy does.


class BuildLibraries(build_ext):
    """Says what to install if the libraries cannot be compiled."""

    def build_extension(self, ext: Extension) -> None:
        try:
            super().build_extension(ext)
        except (CCompilerError, ExecError) as error:
            raise SystemExit(
                f"{error}\nTilewright needs a C compiler to install. Get one with `apt install gcc libc6-dev`, "
                "`dnf install gcc` or `conda install c-compiler`, or on a cluster with `module load gcc`."
            ) from None


setup(
    cmdclass={"build_ext": BuildLibraries},
    ext_modules=[
        Extension(
            "tilewright.storage.native._library",
            sorted(glob("storage/native/*.c")),
            depends=["storage/native/native.h"],
            extra_compile_args=["-O3", "-pthread"],
            extra_link_args=["-pthread"],
        ),
        Extension("tilewright.tasks.filters._correlate", ["tasks/filters/correlate.c"], extra_compile_args=EXACT),
    ],
)
