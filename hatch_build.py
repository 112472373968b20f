"""What a build checks, and the requirements that depend on where it will be installed."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

#: Prints the name of each installed distribution that has the module named by its argument.
_PROVIDERS = """
import sys, importlib.metadata as m
for d in m.distributions():
    name, module = d.metadata.get("Name", ""), sys.argv[1]
    if module in name.lower() and m.PackagePath(module, "__init__.py") in (d.files or ()):
        print(name)
"""


class Hook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        for name in ("sketches", "cost_model", "tasks"):
            if not (Path(self.root) / "ansorlite" / name).is_dir():
                raise RuntimeError(
                    f"ansorlite/{name} must be a link to ../{name}; "
                    "clone again with `git clone -c core.symlinks=true`"
                )
        # Only pip builds with the interpreter that it installs for. Other wheels require neither.
        if self.target_name == "wheel" and "PIP_BUILD_TRACKER" in os.environ:
            tuning = self.metadata.config["project"]["optional-dependencies"]["tuning"]
            build_data["dependencies"] += map(_of_installed_variant, tuning)


def _of_installed_variant(requirement: str) -> str:
    """The requirement, on the distribution that already provides its module if there is one.

    onnxruntime and XGBoost each come in several distributions that write to one folder, so a second
    one would overwrite the first. A requirement cannot name alternatives.
    """
    name, _, lowest = requirement.partition(">=")
    # With these, pip hides the installed packages from a build.
    own = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    command = [sys.executable, "-P", "-c", _PROVIDERS, name.removesuffix("-cpu")]
    installed = subprocess.check_output(command, env=own, text=True).split()
    return f"{installed[0] if installed else name}>={lowest}"
