"""Paceline installed as a user would: in a new environment, away from the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from paceline.up.redis_server import find_redis_server
from tests.support.processes import ROOT, Server
from tests.support.requests import Stream, chat
from worker.backend.kernels import build


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that uncommitted work is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    run("git", "init", cwd=folder)
    run("git", f"--git-dir={folder}/.git", "--work-tree=.", "add", ".", cwd=ROOT)
    identity = (
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "-c",
        "commit.gpgsign=no",
    )
    run("git", *identity, "commit", "--no-verify", "-m", "test", cwd=folder)
    run("git", "reset", "--hard", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """An environment with only a copy of llama-cpp-python, which would take minutes to compile."""
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for file in metadata.files("llama-cpp-python"):
        if file.locate().exists():
            (packages / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file.locate(), packages / file)
    return folder


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    """A value for CXX with which the second install reuses the object files of the first."""
    script, cache = Path(__file__).with_name("caching_compiler.py"), tmp_path_factory.mktemp("cxx")
    caching = shlex.join([sys.executable, "-I", str(script), str(cache)])
    return f"{caching} {os.environ.get('CXX') or 'c++'}"


@pytest.mark.timeout(600)  # it downloads the dependencies
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_paceline_serves_the_page_and_a_reply(
    repository, venv, compiler, tiny_model, tmp_path, cleanup, monkeypatch, source
):
    monkeypatch.setenv("CXX", compiler)
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":  # `build` makes it from the sdist, so both must be whole
        run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=repository)
        (requirement,) = tmp_path.glob("*.whl")
    pip = (sys.executable, "-m", "pip", "--python", venv / "bin/python")
    run(*pip, "uninstall", "--yes", "paceline", cwd=tmp_path)
    run(*pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", requirement, cwd=tmp_path)

    program = venv / "bin/paceline"
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert run(program, "--version", cwd=tmp_path) == f"paceline {version}\n"
    licences = {path.name for path in venv.rglob("paceline-*.dist-info/licenses/**/LICENSE*")}
    assert licences == {"LICENSE", "LICENSES.txt"}

    redis = Path(find_redis_server())
    (tmp_path / redis.name).symlink_to(redis)
    variables = {"PATH": f"{tmp_path}:{os.defpath}", "PYTHONPATH": ""}
    server = Server("up", "-m", tiny_model, program=[program], cwd=tmp_path, variables=variables)
    cleanup.callback(server.close)
    assert ("CPU kernels: Paceline's" in server.output) == build.is_supported()
    assert re.search("<title>Paceline</title>", server.http.get("/").text)
    files = ROOT / "gateway/page/files"
    for path in filter(Path.is_file, files.rglob("*")):
        assert server.http.get(f"/page/{path.relative_to(files)}").content == path.read_bytes()
    assert Stream(server, chat(max_tokens=5, ignore_eos=True)).finish().finish_reason == "length"
