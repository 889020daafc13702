"""Builds libmcax, its plugins and the command into the package, and then the extension.

The library's sources are the surrounding tree in a checkout, and the folder `library` in an sdist. The wheel that this
makes uses the machine's libltdl, libsodium and libxxhash. The script `release` makes one that carries them.
"""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.sdist import sdist

HERE = Path(__file__).resolve().parent
TREE = HERE / "library" if (HERE / "library").is_dir() else HERE.parents[1]
SOURCES = [
    "configure.ac",
    "Makefile.am",
    "mcax.pc.in",
    "*.md",
    "components",
    "contrib",
    "docs",
    "framework",
    "m4",
    "tests",
]
BUILD_PRODUCTS = shutil.ignore_patterns("*.o", "*.lo", "*.la", ".libs", ".deps", ".dirstamp", "__pycache__")


def copy_sources(folder: Path) -> None:
    """Copies what the library's build reads. Of this package, that is only the examples, which it installs."""

    def ignored(parent: str, names: list[str]) -> set[str]:
        return set(names) - {"examples"} if Path(parent) == TREE / "contrib/python" else BUILD_PRODUCTS(parent, names)

    folder.mkdir()
    for source in (found for pattern in SOURCES for found in TREE.glob(pattern)):
        if source.is_dir():
            shutil.copytree(source, folder / source.name, ignore=ignored)
        else:
            shutil.copy2(source, folder)


def install_library(scratch: Path) -> Path:
    """Builds and installs libmcax under `scratch`, and returns the prefix.

    It builds a copy of the tree, since Autotools write beside the sources and refuse paths with spaces.
    """
    sources, prefix = scratch / "sources", scratch / "prefix"
    copy_sources(sources)
    # The default flags would add debug information, which is slow to make and is stripped anyway.
    environment = {"CFLAGS": "-O2", "CXXFLAGS": "-O2", **os.environ}
    for command in (
        ["autoreconf", "--install"],
        ["./configure", f"--prefix={prefix}", f"--libdir={prefix}/lib", "--disable-dependency-tracking"],
        ["make", f"--jobs={os.cpu_count()}", "install-strip"],
    ):
        subprocess.run(command, cwd=sources, env=environment, check=True)
    return prefix


def bundle(prefix: Path, native: Path) -> None:
    """Copies the installed files into the package. UCX, PMIx and the CUDA driver come from the user's machine."""
    shutil.rmtree(native, ignore_errors=True)  # an earlier build may have had other plugins
    for folder in ("bin", "include", "lib/mcax", "lib/mcax-nixl"):
        if (prefix / folder).exists():  # lib/mcax-nixl is built only where there is a C++ compiler
            shutil.copytree(prefix / folder, native / folder)
    shutil.copy(prefix / "lib/libmcax.so.0", native / "lib")


class BuildWithLibrary(build_ext):  # type: ignore[misc]
    def build_extension(self, extension: Extension) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            prefix = install_library(Path(scratch))
            bundle(prefix, Path(self.get_ext_fullpath(extension.name)).parent / "_native")
            extension.include_dirs.append(f"{prefix}/include")
            extension.library_dirs.append(f"{prefix}/lib")
            self.force = True
            super().build_extension(extension)


class SdistWithLibrary(sdist):  # type: ignore[misc]
    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, files)
        copy_sources(Path(base_dir, "library"))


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
    cmdclass={"build_ext": BuildWithLibrary, "sdist": SdistWithLibrary},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
