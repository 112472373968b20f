"""The engine's source, under a model's name."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

from ansorlite.errors import Error

_TEMPLATE = resources.files(__package__) / "template"
FILES = sorted(file.name for file in _TEMPLATE.iterdir())
#: An exported header of such a name would hide the system's, or clash with `R_OK` or `sem_wait`.
_SYSTEM = re.compile(
    r"std\w+|cuda\w*|[frwx]|aio|alloca|assert|complex|ctype|dirent|dlfcn|elf|endian|err|errno|error"
    r"|fcntl|features|fenv|float|getopt|glob|inttypes|libintl|limits|link|locale|malloc|math|memory"
    r"|netdb|poll|pthread|regex|sched|search|semaphore|setjmp|signal|spawn|string|strings|syscall"
    r"|syslog|termios|tgmath|threads|time|uchar|unistd|wchar|wctype|atomic|cnd|sem|thrd",
    re.IGNORECASE,
)


def name_for(folder: Path, name: str | None) -> str:
    """The name that was given, or else the folder's if C can use it."""
    if name is None:
        name = re.sub(r"\W", "_", folder.resolve().name, flags=re.ASCII)
        if _is_usable(name):
            return name
        advice = "its files and functions begin with 'model'; give a name to choose another"
        warnings.warn(f"C cannot use the name {name!r}, so {advice}", stacklevel=4)
        return "model"
    if not isinstance(name, str) or not _is_usable(name):
        raise Error(
            "the name must be a C identifier that neither a system header nor the engine has, "
            f"not {name!r}"
        )
    return name


def _is_usable(name: str) -> bool:
    if not re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII) or _SYSTEM.fullmatch(name):
        return False
    words = {x for file in FILES for x in re.findall(r"\w+_\w+", (_TEMPLATE / file).read_text())}
    return len({rename(word, name) for word in words}) == len(words)


def rename(text: str, name: str) -> str:
    """With the model's name for `net`, where that begins the name of a file or an identifier."""
    return re.sub(r"\bnet(?=[_.])|\b(NET)(?=_)", lambda x: name.upper() if x[1] else name, text)


def source_of(file: str, name: str, values: Mapping[str, object]) -> str:
    """One of `FILES`, with a value for each `@KEY@`."""
    text = rename((_TEMPLATE / file).read_text(), name)
    return re.sub(r"@(\w+)@", lambda x: str(values[x[1]]), text)
