"""A network that is named on the command line: its files, its identity, and its options."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

from ansorlite.cli import arguments
from ansorlite.compiler.network import open_network
from ansorlite.errors import Error
from ansorlite.frontend import files
from ansorlite.tasks.networks import NETWORKS, dimensions


class NamedNetwork:
    def __init__(self, name: str) -> None:
        self.name = name
        self._is_built_in = not os.path.isfile(name) and name in NETWORKS

    @property
    def source(self) -> str | files.ModelFile:
        """What `open_network` takes."""
        return self.name if self._is_built_in else self._file

    @cached_property
    def _file(self) -> files.ModelFile:
        if not os.path.exists(self.name):
            names = ", ".join(NETWORKS)
            raise Error(f"{self.name!r} is neither a file nor a built-in network ({names})")
        return files.ModelFile(self.name)

    @property
    def paths(self) -> list[Path]:
        """Every file that reading it opens."""
        return [] if self._is_built_in else [Path(self.name), *self._file.weight_files]

    @cached_property
    def digest(self) -> str:
        """A hash of the graph and weights. A built-in network's follow from PyTorch's version."""
        if self._is_built_in:
            return f"{self.name}, built by torch {metadata.version('torch')}"
        return self._file.digest

    def read_inputs(self, given: Sequence[str] | None) -> dict[str, Any] | None:
        return arguments.read_inputs(given, self._input_names)

    def _input_names(self) -> list[str]:
        return list(open_network(self.name).types) if self._is_built_in else self._file.inputs

    def read_shapes(self, settings: Sequence[str] | None) -> dict[str, Any]:
        """The API takes any pair as a range or as a shape, by its name; here the spelling says."""
        shapes = arguments.read_shapes(settings)
        for name, value in shapes.items():
            if self._is_input(name):
                shapes[name] = value if isinstance(value, list) else [value]
            elif isinstance(value, list):
                raise Error(
                    f"--shape gives {name!r} a whole shape, but the inputs are "
                    f"{self._input_names()}; a dimension takes one size, or a range as 1:64"
                )
        return shapes

    def _is_input(self, name: str) -> bool:
        if self._is_built_in:  # Asking for its inputs would build it.
            return name not in dimensions(self.name)
        return name in self._file.inputs
