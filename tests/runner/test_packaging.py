"""Installed by pip, offline and without its dependencies, the package trains from another directory."""

import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT, TEXT_RUN

pytestmark = pytest.mark.slow


def run_command(*command, cwd):
    subprocess.run(command, cwd=cwd, check=True, capture_output=True)


needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=needs_git)])
def test_an_installed_package_trains_and_loads_a_run(runner, tmp_path_factory, source):
    clone, site = tmp_path_factory.mktemp("clone"), tmp_path_factory.mktemp("site")
    for name in ("conf", "optimizers", "runner"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    if source == "wheel":
        run_command(sys.executable, "-m", "build", "--no-isolation", cwd=clone)  # an sdist, and from that a wheel
        (target,) = (clone / "dist").glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
            run_command("git", *command.split(), cwd=clone)
        target = f"git+{clone.as_uri()}"
    offline_options = ["--no-deps", "--no-index", "--no-build-isolation"]
    run_command(sys.executable, "-m", "pip", "install", *offline_options, "--target", site, target, cwd=site)

    shipped = {path.relative_to(site / "runner") for path in site.rglob("*.yaml")}
    assert shipped == {path.relative_to(ROOT) for path in (ROOT / "conf").rglob("*.yaml")}
    (site / "runner" / "conf" / "model" / "gpt_tiny.yaml").rename(site / "runner" / "conf" / "model" / "shipped.yaml")
    result = runner.run_subprocess(
        "model=shipped", *TEXT_RUN, "optimizer=foam", "curves=false", env={"PYTHONPATH": str(site)}
    )
    assert result.run.summary["status"] == "finished"
    program = "import runner, sys; print(runner.__file__, type(runner.load(sys.argv[1])).__name__)"
    stdout = subprocess.check_output([sys.executable, "-c", program, result.run.directory], cwd=site, text=True)
    assert stdout.split() == [str(site / "runner" / "__init__.py"), "GPT"]
