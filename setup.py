"""Builds the two small C libraries. Without a C compiler the install still works, and Python does their work."""

from setuptools import Extension, setup

EXACT = ["-O3", "-ffp-contract=off"]  # A fused multiply-add would round otherwise than NumPy does.

setup(
    ext_modules=[
        Extension("tilewright.storage._bulk", ["storage/bulk.c"], optional=True),
        Extension(
            "tilewright.tasks.filters._correlate",
            ["tasks/filters/correlate.c"],
            extra_compile_args=EXACT,
            optional=True,
        ),
    ]
)
