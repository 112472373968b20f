"""The tuning log: an append-only file of records, one JSON object to a line."""

from __future__ import annotations

import fcntl
import gzip
import io
import itertools
import json
import lzma
import operator
import os
import re
import tempfile
import warnings
import zlib
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

from ansorlite.errors import Error, expect
from ansorlite.ir.definition import Definition
from ansorlite.plan.records import AnyRecord, NetworkRecord, PrecisionRecord, Record, from_json

FORMAT = 1
_MARK = "ansorlite"
_OPENING = f'{{"{_MARK}":'
#: How we begin a trial's line. Its task's key follows, so other tasks' lines need no parsing.
_TRIAL = f'{_OPENING}{FORMAT},"kind":"trial","task":"'
_KEY = slice(len(_TRIAL), len(_TRIAL) + 20)
_FIRST_TIME = re.compile(r'"times_us":\[(\d+\.?\d*)')
_OTHER_TASKS = 256
#: Where a record begins. Inside a string its quotes would be escaped.
_START = re.compile(f"(?={re.escape(_OPENING)})")
_OURS = re.compile(rf'(?=.*"kind":).*"{_MARK}": ?\d|\{{"{_MARK}":\d')
_LOOKED_AT = 8  # So many lines that are no records show that a file is no log.
_BLANK = " \t\r\n\ufeff"
#: By suffix: the first bytes of such a file, and the module that opens it.
COMPRESSIONS: dict[str, tuple[bytes, Any]] = {
    ".gz": (b"\x1f\x8b", gzip),
    ".xz": (b"\xfd7zXZ", lzma),
}

PathLike: TypeAlias = "str | os.PathLike[str]"


def line_of(record: AnyRecord) -> str:
    return json.dumps({_MARK: FORMAT, **record.to_json()}, separators=(",", ":")) + "\n"


def _compression(file: io.BufferedReader) -> Any:
    head = file.peek(8)
    return next((module for magic, module in COMPRESSIONS.values() if head.startswith(magic)), None)


def read(path: Path, tasks: Container[str] | None = None) -> Iterator[AnyRecord]:
    """A file's records in order. Given the keys of some tasks, most others' trials are left out."""
    try:
        with path.open("rb") as file:  # Only once, for it may be a pipe.
            module = _compression(file)
            data = module.open(file) if module else file
            with io.TextIOWrapper(data, encoding="utf-8-sig", errors="replace") as lines:
                yield from _parse(lines, path, tasks)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise Error(f"cannot read the log {path}: {cause}") from error


class Log:
    """The records of a file, and of this run. Without a path they are only kept in memory."""

    def __init__(
        self,
        path: PathLike | None = None,
        *,
        must_exist: bool = False,
        tasks: Collection[str] | None = None,
        earlier: PathLike | None = None,
    ) -> None:
        """Open a log and read the trials of `tasks`: by default all, and none if it is empty.

        `earlier` is another log, which is only read.
        """
        expect("load_log", earlier, str | os.PathLike | None, "a path")
        expect("log", path, str | os.PathLike | None, "a path")
        self.path = None if path is None else Path(path)
        self.trials: dict[str, list[Record]] = defaultdict(list)
        self.networks: dict[str, list[NetworkRecord]] = defaultdict(list)
        #: By network, every node that a record keeps in fp32, with the cause.
        self.wide_nodes: dict[str, dict[str, str]] = defaultdict(dict)
        #: The records of precision in this file itself, and not only in the earlier one.
        self.own_precisions: set[PrecisionRecord] = set()
        #: By task, on whatever GPU. It also has some that were not asked for.
        self.fastest: dict[str, Record] = {}
        self._sources = [self.path] if self.path and (must_exist or self.path.exists()) else []
        if earlier is not None and not (
            self.path and self.path.resolve() == Path(earlier).resolve()
        ):
            self._sources.insert(0, Path(earlier))
        #: The tasks whose trials have been read; None before the first reading.
        self._asked: set[str] | None = None
        self._unwritten: list[AnyRecord] = []
        if tasks is None or tasks:
            self.read(tasks)

    def read(self, tasks: Collection[str] | None) -> None:
        """Read the trials of these tasks too, or of all. A pipe can answer only the first call."""
        is_first, known = self._asked is None, self._asked or set()
        if not is_first and tasks is not None and known.issuperset(tasks):
            return
        for source in self._sources:
            for record in read(source, tasks):
                if not isinstance(record, Record):
                    if is_first:
                        self._keep(record, is_own=source == self.path)
                elif (key := record.definition.key) not in known:
                    (self._keep if tasks is None or key in tasks else self._compare)(record)
        self._asked = known.union(tasks or ())
        self._sources = [path for path in self._sources if tasks is not None and path.is_file()]

    def append(self, record: AnyRecord) -> None:
        self._write(line_of(record))
        self._keep(record)
        if self.path is None:
            self._unwritten.append(record)

    @contextmanager
    def rescuing(self) -> Iterator[None]:
        """If an error comes out, measurements that no file holds go to a new one."""
        try:
            yield
        except Exception:
            if any(isinstance(record, Record) for record in self._unwritten):
                self._rescue()
            raise

    def _rescue(self) -> None:
        for folder in os.curdir, None:
            with suppress(OSError):
                handle, name = tempfile.mkstemp(".jsonl", "measurements-", folder)
                with open(handle, "w", encoding="utf-8") as file:
                    file.writelines(map(line_of, self._unwritten))
                self._unwritten.clear()
                warnings.warn(
                    f"this run's measurements are kept in {name}; give that as the log to resume",
                    stacklevel=4,
                )
                return

    def create(self) -> None:
        """Make the file even if no record is written, since later commands will name it."""
        if self.path is not None and not self.path.exists():
            self._write("")

    def check_writable(self) -> None:
        self._write("")
        if self.path is not None:
            with self.path.open("rb") as file:
                if _compression(file):
                    raise Error(f"cannot add to the log {self.path}, which is compressed")

    def _write(self, line: str) -> None:
        """The whole line or none of it, while other runs that share the file wait."""
        if self.path is None:
            return
        try:
            with self.path.open("a+b", buffering=0) as file:
                with suppress(OSError):  # Without locks, appending still keeps lines apart.
                    fcntl.flock(file, fcntl.LOCK_EX)
                size = file.seek(0, os.SEEK_END)
                if line and size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                    line = "\n" + line  # After a torn line.
                rest = line.encode()
                try:
                    while rest:
                        rest = rest[file.write(rest) :]
                except OSError:
                    with suppress(OSError):
                        file.truncate(size)
                    raise
        except OSError as error:
            raise Error(f"cannot write to the log {self.path}: {error.strerror}") from error

    def _keep(self, record: AnyRecord, *, is_own: bool = True) -> None:
        if isinstance(record, Record):
            self.trials[record.definition.key].append(record)
            self._compare(record)
        elif isinstance(record, NetworkRecord):
            self.networks[record.network].append(record)
        else:
            self.wide_nodes[record.network].update(record.widened)
            if is_own:
                self.own_precisions.add(record)

    def _compare(self, record: Record) -> None:
        key, time = record.definition.key, record.latency_us
        if (
            time
            and not record.schedule.is_library
            and time < (self.fastest.setdefault(key, record).latency_us or 0)
        ):
            self.fastest[key] = record


def _sift(lines: Iterable[str], tasks: Container[str] | None) -> Iterator[tuple[int, str]]:
    """Numbered lines. Of other tasks' trials, only the fastest of the latest few tasks come, last.

    Those are told by their first timing, without decoding them.
    """
    others: dict[str, tuple[float, int, str]] = {}
    is_first = True
    for number, line in enumerate(lines, start=1):
        is_whole = line.startswith(_TRIAL) and line.endswith("}}\n")
        if tasks is None or not is_whole or line[_KEY] in tasks or line.count(_OPENING) > 1:
            yield number, line
        elif is_first:  # It shows that the file is a log.
            is_first = False
            yield number, line
        elif found := _FIRST_TIME.search(line):
            entry = float(found[1]), number, line
            others[line[_KEY]] = min(others.pop(line[_KEY], entry), entry)
            if len(others) > _OTHER_TASKS:
                del others[next(iter(others))]
    yield from (entry[1:] for entry in others.values())


def _is_log(head: list[str]) -> bool:
    """Whether a file's first lines have a record, or nothing but the start of one."""
    is_torn = len(head) < 2 and _TRIAL.startswith("".join(head))
    return is_torn or any(map(_OURS.match, head))


def _parse(lines: Iterable[str], path: Path, tasks: Container[str] | None) -> Iterator[AnyRecord]:
    definitions: dict[str, Definition] = {}
    stripped = ((number, raw.strip(_BLANK)) for number, raw in _sift(lines, tasks))
    filled = (pair for pair in stripped if pair[1])
    head = list(itertools.islice(filled, _LOOKED_AT))
    if not _is_log([line for _, line in head]):
        raise Error(f"{path} is not a tuning log, which has one record in JSON on each line")
    for number, line in itertools.chain(head, filled):
        # Logs that were joined after a line without an end have two records on it.
        for piece in filter(None, (piece.strip(_BLANK) for piece in _START.split(line))):
            try:
                data = json.loads(piece)
                if (version := operator.index(data[_MARK])) <= FORMAT:
                    record = from_json(data, definitions)
            except Exception as error:  # Building a damaged definition can fail in any way.
                warnings.warn(
                    f"skipped line {number} of {path}, which is damaged: {error!r:.200}",
                    stacklevel=2,
                )
                continue
            if version > FORMAT:
                raise Error(
                    f"line {number} of {path} has format {version}, and this version of "
                    f"ansorlite reads up to {FORMAT}: upgrade it"
                )
            yield record
