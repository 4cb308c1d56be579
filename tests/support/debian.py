"""Debian's current llama.cpp and whisper.cpp, packed like their makers' own releases.

Unlike conda-forge's build, Debian's has kernels for modern CPUs, as the real releases do. It comes
from the testing suite, so it brings that suite's C library and loader. Nothing is installed.
"""

import platform
import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock

from tests.support.releases import asset_name

CPU, VULKAN, WHISPER = "ubuntu-x64", "ubuntu-vulkan-x64", "whisper-bin-ubuntu-x64"
PROGRAMS = ("llama-server", "llama-fit-params")
PACKAGES = {
    CPU: ["llama.cpp-tools", "llama.cpp-tools-extra"],
    VULKAN: [
        "llama.cpp-tools",
        "llama.cpp-tools-extra",
        "libggml0-backend-vulkan",
        "mesa-vulkan-drivers",
    ],
    WHISPER: ["whisper.cpp-tools"],
}
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
LOADER = "ld-linux-x86-64.so.2"

# The programs look for their loader in the working folder, so their arguments need absolute paths.
LAUNCHER = """#!/bin/sh
cd "$(dirname "$(readlink -f "$0")")/lib" || exit 1
export LD_LIBRARY_PATH="$PWD" VK_DRIVER_FILES="$PWD/lvp_icd.json"
exec "$PWD/{program}" "$@"
"""


class UnavailableError(Exception):
    """This machine cannot fetch or run Debian's build."""


def archive(cache, tag, variant=CPU):
    """Return the path of a release archive with the given tag, whatever Debian's build number is.

    The Vulkan variant lists a software device if GGML_VK_VISIBLE_DEVICES is 0, and otherwise none.
    """
    build = unpacked(cache, variant)
    path = build.parent / (f"{variant}.tar.gz" if variant == WHISPER else asset_name(tag, variant))
    with FileLock(f"{path}.lock"):
        if not path.exists():
            partial = path.with_suffix(".partial")
            # Stored without compression, because tests unpack it often and fetch it over loopback.
            with tarfile.open(partial, "w:gz", compresslevel=0) as tar:
                tar.add(build, variant if variant == WHISPER else f"llama-{tag}")
            partial.rename(path)
    return path


def unpacked(cache, variant=CPU):
    """Return a folder with the programs. It is fetched once; delete it to get a newer build."""
    build = Path(cache).absolute() / "test-debian" / variant / "build"
    build.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{build}.lock"):
        if not build.exists():
            with tempfile.TemporaryDirectory(dir=build.parent) as temporary:
                folder = Path(temporary)
                _extract_packages(PACKAGES[variant], folder / "apt", folder / "root")
                programs = ["whisper-server"] if variant == WHISPER else PROGRAMS
                _assemble(programs, folder / "root", folder / "build")
                (folder / "build").rename(build)
    return build


def _extract_packages(names, state, root):
    """Extract packages and their dependencies into `root`, leaving the system's apt state alone."""
    if platform.machine() != "x86_64" or not shutil.which("apt-get"):
        raise UnavailableError("it needs Debian on x86-64")
    (state / "lists" / "partial").mkdir(parents=True)
    (state / "archives" / "partial").mkdir(parents=True)
    (state / "sources.list").write_text(f"deb [signed-by={KEYRING}] {_mirror()} testing main\n")
    options = {
        "Dir::Etc::SourceList": state / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": state / "lists",
        "Dir::State::Status": "/dev/null",  # nothing counts as installed, so all is downloaded
        "Dir::Cache": state,
        "Debug::NoLocking": "true",
        "APT::Sandbox::User": "root",  # apt's own user cannot enter a private folder
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in options.items())]
    _run(*apt, "update", "--error-on=any")
    _run(*apt, "install", "--download-only", "--no-install-recommends", *names)
    for package in (state / "archives").glob("*.deb"):
        _run("dpkg-deb", "--extract", package, root)


def _mirror():
    """Return the address of the Debian mirror that this machine is set to use."""
    targets = _run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not targets:
        raise UnavailableError("apt knows no Debian mirror; run apt-get update")
    return targets[0]


def _assemble(names, root, build):
    """Copy the programs and just the libraries that they load into one folder that can move."""
    system, lib = root / "usr/lib/x86_64-linux-gnu", build / "lib"
    lib.mkdir(parents=True)
    programs = [root / "usr/bin" / name for name in names]
    # These are opened while running: ggml's backends, and Mesa's software Vulkan driver.
    plugins = [*system.glob("ggml/*/*.so"), *system.glob("libvulkan_lvp.so")]
    needed = {system / LOADER, *plugins, *root.glob("usr/share/vulkan/icd.d/lvp_icd.json")}
    for file in programs + plugins:
        listing = _run(
            system / LOADER, "--library-path", f"{system}:{system}/llama", "--list", file
        )
        needed |= {Path(path) for path in re.findall(r"=> (.+) \(0x", listing)}
    for file in needed:
        shutil.copy(file, lib / file.name)
    for program in programs:
        (lib / program.name).write_bytes(_with_local_loader(program.read_bytes()))
        (build / program.name).write_text(LAUNCHER.format(program=program.name))
        for file in (lib / program.name, build / program.name):
            file.chmod(0o755)


def _with_local_loader(program):
    """Return a program that starts through the loader in its working folder.

    Running the loader as a command would be simpler, but the process would then have the loader's
    name, and llama-server's router could not start copies of itself.
    """
    usual = f"/lib64/{LOADER}".encode()
    return program.replace(usual, f"./{LOADER}".encode().ljust(len(usual), b"\0"), 1)


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    if done.returncode:
        raise UnavailableError(f"{Path(command[0]).name} failed: {done.stderr.strip()[-300:]}")
    return done.stdout
