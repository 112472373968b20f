"""What users install: one import name, which works away from the checkout."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import hatchling
import pytest

ROOT = Path(__file__).parent.parent
LINKED = ["sketches", "cost_model", "tasks"]


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.fixture
def checkout(tmp_path):
    folder, litter = tmp_path / "checkout", shutil.ignore_patterns("__pycache__")
    for name in "ansorlite", *LINKED:
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=litter)
    for name in "pyproject.toml", "hatch_build.py", "README.md", "LICENSE":
        shutil.copy(ROOT / name, folder)
    return folder


def wheel(checkout):
    """Built by way of the source distribution, so that both are tested."""
    done = python("-m", "build", "--no-isolation", checkout)
    assert done.returncode == 0, done.stdout + done.stderr
    (path,) = checkout.glob("dist/*.whl")
    tops = {name.split("/")[0] for name in zipfile.ZipFile(path).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"ansorlite"}
    assert not any("measurements" in name for name in zipfile.ZipFile(path).namelist())
    templates = {str(x.relative_to(checkout)) for x in checkout.glob("ansorlite/*/template/*")}
    assert templates and templates <= set(zipfile.ZipFile(path).namelist())
    return path


def git_url(checkout):
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in ["init", "-q"], ["add", "."], ["commit", "-qm", "Everything"]:
        subprocess.run(git + command, check=True)
    return f"git+{checkout.as_uri()}"


def install(source, site):
    """Gives the content of each file of the package and of its commands."""
    options = "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", site
    done = python("-m", "pip", "install", *options, source)
    assert done.returncode == 0, done.stderr
    paths = [*site.glob("ansorlite/**/*"), *site.glob("bin/*")]
    return {path.relative_to(site): path.read_bytes() for path in paths if path.is_file()}


def test_an_installed_copy_tunes_beside_a_users_own_tasks_module(checkout, tmp_path):
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    assert install(git_url(checkout), tmp_path / "from git") == install(wheel(checkout), site)
    shutil.rmtree(checkout)
    elsewhere.mkdir()
    (elsewhere / "tasks.py").write_text("raise SystemExit('this is not ansorlite.tasks')")
    away = {"cwd": elsewhere, "env": os.environ | {"PYTHONPATH": f"{elsewhere}:{site}"}}
    assert python("-c", "import ansorlite; print(ansorlite.__file__)", **away).stdout.startswith(
        str(site)
    )
    done = python(site / "bin" / "tune_network", "tiny", "--trials", 5, "--device", "cpu", **away)
    assert "Error against onnxruntime" in done.stdout, done.stderr
    assert (elsewhere / "tiny.ansor").exists()


def requirements(folder):
    (path,) = folder.glob("*.whl")
    (own,) = metadata.distributions(path=[str(path)])
    return [x for x in own.requires if x.startswith(("onnxruntime", "xgboost")) and ";" not in x]


def test_pip_requires_the_variants_that_are_installed_and_other_builds_none(checkout, tmp_path):
    venv.create(home := tmp_path / "venv")
    (site,) = home.glob("lib/*/site-packages")
    # As in pip's isolated builds, the tools are on PYTHONPATH and the environment is another.
    build = "import sys, hatchling.build as b; b.build_wheel(sys.argv[1])"
    tools = {"PYTHONPATH": str(Path(hatchling.__file__).parent.parent)}

    def built(name, **more):
        command = [home / "bin" / "python", "-c", build, tmp_path / name]
        subprocess.run(command, cwd=checkout, env=os.environ | tools | more, check=True)
        return sorted(requirements(tmp_path / name))

    by_pip = {"PIP_BUILD_TRACKER": str(tmp_path)}
    assert built("fresh", **by_pip) == ["onnxruntime>=1.30", "xgboost-cpu>=3.1"]
    modules = {"onnxruntime_genai": "genai", "onnxruntime_gpu": "onnxruntime", "xgboost": "xgboost"}
    for name, module in modules.items():
        (about := site / f"{name}-9.dist-info").mkdir()
        (about / "METADATA").write_text(f"Name: {name.replace('_', '-')}\nVersion: 9\n")
        (about / "RECORD").write_text(f"{module}/__init__.py,,\n")
        (site / module).mkdir()
        (site / module / "__init__.py").touch()
    assert built("beside", **by_pip) == ["onnxruntime-gpu>=1.30", "xgboost>=3.1"]
    assert built("elsewhere") == []


def test_a_clone_without_links_fails_to_build(checkout):
    for name in LINKED:
        (checkout / "ansorlite" / name).unlink()
        (checkout / "ansorlite" / name).write_text(f"../{name}")
    done = python("-m", "build", "--wheel", "--no-isolation", checkout)
    assert done.returncode != 0
    assert "must be a link" in done.stdout + done.stderr
