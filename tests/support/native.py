"""What tests need of the C tool chain, and the rule that CI may skip none of it."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig

import pytest


def require(condition, reason):
    """Skip the test without `condition`, except in CI on Linux, where a skip would hide a broken build."""
    if not condition:
        (pytest.fail if os.environ.get("CI") == "true" and sys.platform == "linux" else pytest.skip)(reason)


def compile_library(output, *arguments):
    require(sys.platform == "linux" and shutil.which("cc"), "needs Linux and a C compiler")
    flags = ["-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", *shlex.split(os.environ.get("CFLAGS", ""))]
    subprocess.run(["cc", *flags, "-o", output, *arguments], check=True)
    return output
