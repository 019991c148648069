"""Reading text files, so that the way they were saved makes no difference."""

import codecs
import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import latebloom as lb

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class Document(NamedTuple):
    name: str
    text: str  # every line ends with "\n"


def python_reference() -> Document:
    from pydoc_data.topics import topics

    # Topics repeat one another's paragraphs, which would leak training text into validation.
    paragraphs = dict.fromkeys(part.strip("\n") for name in sorted(topics) for part in topics[name].split("\n\n"))
    return Document("Python's reference manual", "\n\n".join(paragraphs) + "\n")


def read_all(key: str, files: Files, encoding: str) -> list[Document]:
    paths = [files] if isinstance(files, str | os.PathLike) else files
    if not (isinstance(paths, Sequence) and paths and all(isinstance(path, str | os.PathLike) for path in paths)):
        raise lb.InputError(f"task_args.{key} needs a file or a list of files, got {files!r}.")
    return [read(Path(path).expanduser(), encoding) for path in paths]


def read(path: Path, encoding: str) -> Document:
    # Imported here, because loading an exported model imports this module and reads no text.
    from bs4.dammit import EncodingDetector

    try:
        raw = path.read_bytes()
    except FileNotFoundError:
        raise lb.InputError(f"the corpus {path} does not exist (looked for {path.absolute()}).") from None
    except OSError as error:
        raise lb.InputError(f"the corpus {path} cannot be read: {error.strerror}. Name a text file.") from None
    if raw in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):  # EncodingDetector misses these with no text after them.
        raw = b""
    raw, marked_encoding = EncodingDetector.strip_byte_order_mark(raw)
    encoding = marked_encoding or encoding
    remedy = "Save it as UTF-8 text, or set task_args.encoding (cp1252 or utf-16-le, say)."
    try:
        text = raw.decode(encoding)
    except LookupError:
        raise lb.InputError(f'task_args.encoding: "{encoding}" is no text encoding. Try utf-8 or cp1252.') from None
    except UnicodeDecodeError as error:
        line = len((raw[: error.start] + b".").splitlines())
        raise lb.InputError(f"{path}:{line}: byte {raw[error.start]:#04x} is not valid {encoding}. {remedy}") from None
    if "\0" in text:
        raise lb.InputError(f"{path} holds NUL bytes, so it is binary or not in the {encoding} encoding. {remedy}")
    # Files joined with cat have marks in the middle too.
    text = unicodedata.normalize("NFC", text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n"))
    if not text.strip():
        raise lb.InputError(f"the corpus {path} is empty. Name a file with text in it.")
    return Document(str(path), text.rstrip("\n") + "\n")
