"""Builds libmcax, its plugins and the command from the surrounding tree into the package, and then the extension."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

TREE = Path(__file__).resolve().parents[2]


def install_library(scratch: Path) -> Path:
    """Builds and installs libmcax under `scratch`, and returns the prefix.

    It builds a copy of the tree, since Autotools write beside the sources and refuse paths with spaces.
    """
    sources, prefix = scratch / "sources", scratch / "prefix"
    shutil.copytree(TREE, sources, ignore=shutil.ignore_patterns(".git", "build", "autom4te.cache", "python"))
    # The default flags would add debug information, which is slow to make and is stripped anyway.
    environment = {"CFLAGS": "-O2", "CXXFLAGS": "-O2", **os.environ}
    for command in (
        ["autoreconf", "--install"],
        ["./configure", f"--prefix={prefix}", f"--libdir={prefix}/lib", "--disable-dependency-tracking"],
        ["make", f"--jobs={os.cpu_count()}", "install-strip", r"LDFLAGS=-Wl,-rpath,\$$ORIGIN"],
    ):
        subprocess.run(command, cwd=sources, env=environment, check=True)
    return prefix


def bundle(prefix: Path, native: Path) -> None:
    """Copies the installed files into the package. UCX, PMIx and the CUDA driver come from the user's machine."""
    for folder in ("bin", "include", "lib/mcax", "lib/mcax-nixl"):
        if (prefix / folder).exists():  # lib/mcax-nixl is built only where there is a C++ compiler
            shutil.copytree(prefix / folder, native / folder, dirs_exist_ok=True)
    library = prefix / "lib/libmcax.so.0"
    needed = subprocess.check_output(["ldd", library], text=True)
    for path in [library, *re.findall(r"lib(?:ltdl|sodium|xxhash)\S* => (\S+)", needed)]:
        shutil.copy(path, native / "lib")


class BuildWithLibrary(build_ext):  # type: ignore[misc]
    def build_extension(self, extension: Extension) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            prefix = install_library(Path(scratch))
            bundle(prefix, Path(self.get_ext_fullpath(extension.name)).parent / "_native")
            extension.include_dirs.append(f"{prefix}/include")
            extension.library_dirs.append(f"{prefix}/lib")
            self.force = True
            super().build_extension(extension)


setup(
    version=re.findall(r"AC_INIT\(\[mcax], \[(.*?)]", (TREE / "configure.ac").read_text())[0],
    ext_modules=[
        Extension(
            "mcax._core",
            sorted(map(str, Path("extension").glob("*.c"))),
            libraries=["mcax"],
            runtime_library_dirs=["$ORIGIN/_native/lib"],
            extra_compile_args=["-std=c11", "-fvisibility=hidden"],
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildWithLibrary},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
