"""Stops a build from a clone whose links became plain files: its wheel would lack three folders."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class LinksMustResolve(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        for name in ("sketches", "cost_model", "tasks"):
            if not (Path(self.root) / "ansorlite" / name).is_dir():
                raise RuntimeError(
                    f"ansorlite/{name} must be a link to ../{name}; "
                    "clone again with `git clone -c core.symlinks=true`"
                )
