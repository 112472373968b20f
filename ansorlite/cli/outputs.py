"""Where commands write. An output is checked before the work, and never replaces an input."""

from __future__ import annotations

import itertools
import os
import warnings
import zipfile
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from ansorlite.cli import arguments
from ansorlite.errors import Error
from ansorlite.runtime import files

if TYPE_CHECKING:
    from ansorlite.cli.networks import NamedNetwork
    from ansorlite.model.model import Model


class Claims:
    """The files that one command reads or writes, by whatever names and links they are reached."""

    def __init__(self, read: Iterable[Path | None], inputs: Sequence[str] | None) -> None:
        """`inputs` are the values of --inputs."""
        paths = [*filter(None, read), *arguments.input_files(inputs)]
        self._taken = set(map(_identity, paths))

    def __contains__(self, path: Path) -> bool:
        return _identity(path) in self._taken and not files.is_stream(path)

    def add(self, *paths: Path | None) -> None:
        self._taken.update(map(_identity, filter(None, paths)))

    def add_log(self, path: Path | None) -> None:
        """A log is read and then appended to, so it must be no other file of the command."""
        if path is not None and path in self:
            raise Error(f"{path} cannot be the log too, since the command reads it; name another")
        self.add(path)

    def add_outputs(self, *paths: Path | None) -> None:
        for path in filter(None, paths):
            if path in self:
                raise Error(
                    f"this would overwrite {path}, which the command uses; name another file"
                )
            check_writable(path)
            self.add(path)


def _identity(path: Path) -> Hashable:
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


class Destination:
    """Where a network's model is saved: the file that the user named, or else a name of ours.

    Ours is `net.ansor`, or the first of `net-2.ansor`, `net-3.ansor`, ... that loses nothing.
    """

    def __init__(
        self, network: NamedNetwork, output: str | None, claims: Claims, *, tunes: bool
    ) -> None:
        """`output` is the value of --output, which names a folder if it ends with a slash."""
        self._network, self._claims, self._tunes = network.digest, claims, tunes
        self._stem, self._folder = Path(network.name).stem, Path(output or "")
        self._named = Path(output) if output and not output.endswith(os.sep) else None
        if self._named is not None:
            claims.add_outputs(self._named)
            return
        try:
            self._folder.mkdir(exist_ok=True)
        except OSError as error:
            raise Error(
                "with several networks or a closing slash --output is a folder, and "
                f"{self._folder} cannot be one: {error.strerror}"
            ) from error
        check_writable(self._free_path())

    def save(self, model: Model, *, from_log: bool = False) -> Path:
        """The name is chosen only now, since another command may have taken one meanwhile."""
        from ansorlite.runtime import archive

        stored, origin = (
            model.contents(),
            archive.Origin(self._network, self._tunes or from_log),
        )
        if self._named is not None:
            archive.save(stored, self._named, origin)
            return self._named
        with files.lock_folder(self._folder):
            archive.save(stored, path := self._free_path(), origin)
        if path != (usual := self._path(1)):
            cause = self._reason_to_keep(usual) or "was in use"
            warnings.warn(
                f"{usual} {cause}, so the model is saved as {path}; -o {usual} would replace it"
                if usual not in self._claims
                else f"{usual} is another file of this command, so the model is saved as {path}",
                stacklevel=1,
            )
        self._claims.add(path)
        return path

    def _path(self, number: int) -> Path:
        return self._folder / f"{self._stem}{f'-{number}' * (number > 1)}.ansor"

    def _free_path(self) -> Path:
        paths = map(self._path, itertools.count(1))
        return next(x for x in paths if x not in self._claims and not self._reason_to_keep(x))

    def _reason_to_keep(self, path: Path) -> str | None:
        from ansorlite.runtime.archive import origin_of

        if not os.path.lexists(path):
            return None
        if (origin := origin_of(path)) is None:
            return "does not say which network it was made from"
        if origin.network != self._network:
            return "holds another graph or other weights"
        if origin.tuned and not self._tunes:
            return "holds a tuned model"
        return None if os.access(path, os.W_OK) else "is write-protected"


def check_writable(path: Path) -> None:
    """Fail before the work, not after it."""
    with _reporting(path):
        if path.is_dir() or not path.parent.is_dir():
            raise Error(f"cannot write {path}: it is a folder, or its folder does not exist")
        files.check_writable(path)


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    with _reporting(path), files.replacing(path) as file:
        yield file


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from error


def is_npy(path: Path) -> bool:
    return path.name.lower().endswith(".npy")


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """An .npy file, or else an .npz. `np.savez` takes names as keywords, which not all can be."""
    import numpy as np

    if is_npy(path):
        (array,) = arrays.values()
        with writing(path) as file:
            np.lib.format.write_array(file, array)
        return
    with writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
