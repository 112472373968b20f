"""The ways in which an ONNX model is written to a file, and files that only look like one."""

from __future__ import annotations

import re

import onnx
import onnx.parser
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from ansorlite.errors import Error

POINTER = b"version https://git-lfs"
_ZIP, _ORT = b"PK\x03\x04", b"ORTM"
#: After any byte-order mark and comments: JSON, ONNX's own syntax, or protobuf's text format. The
#: binary format starts with a field's tag, which is none of these.
_TEXT = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#.*)*+(?:(\{)|(<)|[a-z_]++\s*+[:{])")


def is_text(content: bytes) -> bool:
    return _TEXT.match(content) is not None


def parse_model(content: bytes, label: str) -> onnx.ModelProto:
    """The content decides how it is read, whatever the file is called."""
    if content.startswith(POINTER):
        raise Error(f"{label} is a Git LFS pointer; fetch the file with `git lfs pull`")
    if content.startswith(_ZIP):
        raise Error(
            f"{label} is a zip file, as a saved model or a PyTorch checkpoint is; give an ONNX file"
        )
    if content[4:8] == _ORT:
        raise Error(
            f"{label} is in onnxruntime's own ORT format (.ort), not ONNX; "
            "give the ONNX file that it was converted from"
        )
    if start := _TEXT.match(content):
        return _parse_text(content, label, start[1] or start[2])
    try:
        return onnx.load_model_from_string(content)
    except DecodeError as error:
        raise Error(f"cannot read {label} as ONNX; it may be cut short: {error}") from error


def _parse_text(content: bytes, label: str, bracket: bytes | None) -> onnx.ModelProto:
    model = onnx.ModelProto()
    try:
        text = content.decode("utf-8-sig")
        if bracket == b"<":
            return onnx.parser.parse_model(text)
        (json_format if bracket else text_format).Parse(text, model)
    except Exception as error:  # The three parsers' errors have no common base.
        detail = error.args[0] if isinstance(error, onnx.parser.ParseError) else error
        cause = detail.decode(errors="replace") if isinstance(detail, bytes) else str(detail)
        summary = " ".join(cause.split())[:300]
        raise Error(
            f"{label} is text, but not an ONNX model in a text format: {summary}"
        ) from error
    return model
