"""A folder on a disk or in an object store, whose files appear whole or not at all. It waits out outages."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from latebloom.errors import InputError
from latebloom.storage.blobs import CHUNK_BYTES, Blob, writing_in_chunks
from latebloom.storage.outages import is_passing, patiently, without_waiting

Content = bytes | memoryview | IO[bytes] | Blob

_UPLOADING_BYTES = 2**26  # that may be on their way to an object store at once
_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EBADF)


class FileStatus(NamedTuple):
    size: int
    modified: int  # in nanoseconds


def is_uri(location: str) -> bool:
    return "://" in location and not location.startswith("file://")


class Store:
    """`location` is an absolute path or a URI. Names are relative to it, with forward slashes."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        given = os.fspath(location)
        self.path = None if is_uri(given) else Path(given.removeprefix("file://")).expanduser().absolute()
        self.location = given.rstrip("/") if self.path is None else str(self.path)
        if self.path is None and not re.match(r"\w+://[^/@?]+(/|$)", self.location):
            raise InputError(
                "a URI for results looks like s3://bucket/runs. "
                "Give keys, endpoint and region in the environment, such as AWS_ENDPOINT_URL."
            )

    def __truediv__(self, name: str) -> "Store":
        return Store(f"{self.location}/{name}")

    def __str__(self) -> str:
        return self.location

    @property
    def name(self) -> str:
        return self.location.rpartition("/")[2]

    @property
    def parent(self) -> "Store":
        """That of a root or a bucket is itself."""
        if self.path:
            return Store(self.path.parent)
        return Store(self.location.rpartition("/")[0]) if self.location.count("/") > 2 else self

    def _remote(self, name: str) -> tuple[Any, str]:
        scheme, rest = self.location.split("://", 1)
        bucket, _, inside = rest.partition("/")
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        system, root = _filesystem(scheme, bucket, endpoint)
        return system, "/".join(part for part in (root, inside, name) if part)

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        """Raises FileNotFoundError."""
        return patiently(lambda: self._read(name, start, length), self.location)

    def chunks(self, name: str, start: int = 0) -> Iterator[bytes]:
        """A file from `start` to its end, a part at a time. Raises FileNotFoundError."""
        while True:
            chunk = self.read(name, start, CHUNK_BYTES)
            yield chunk
            if len(chunk) < CHUNK_BYTES:
                return
            start += CHUNK_BYTES

    def open(self, name: str) -> IO[bytes]:
        """A seekable reader, whose reads wait out no outage. In an object store each is a request."""
        return patiently(lambda: self._open(name), self.location)

    def status(self, name: str) -> FileStatus | None:
        """None if there is no such file."""
        return patiently(lambda: self._status(name), self.location)

    def copy_out(self, name: str, target: Path) -> None:
        """The copy appears whole or not at all. Raises FileNotFoundError."""
        with Store(target.parent).writing(target.name) as file:
            file.writelines(self.chunks(name))

    def write(self, name: str, content: Content, durable: bool = False) -> None:
        """`durable` waits for the disk, so that the file also outlasts a power cut."""
        patiently(lambda: self._write(name, content, durable), self.location)

    def names(self, folder: str = "") -> list[str]:
        """What is directly inside; nothing if there is no such folder."""
        return patiently(lambda: self._names(folder), self.location)

    def remove(self, name: str) -> None:
        """Remove a file or a folder, if it is there."""
        patiently(lambda: self._remove(name), self.location)

    def move(self, name: str, target: str) -> None:
        """Give a file another name. Raises FileNotFoundError."""
        if self.path:
            patiently(partial(os.replace, self.path / name, self.path / target), self.location)
        else:
            system, path = self._remote(name)
            patiently(partial(system.move, path, self._remote(target)[1]), self.location)

    def size(self, name: str) -> int:
        """The bytes of a file, or of all that a folder holds; 0 if it is not there."""
        return patiently(lambda: self._size(name), self.location)

    def _size(self, name: str) -> int:
        if self.path:
            inside = [Path(parent, file) for parent, _, files in os.walk(self.path / name) for file in files]
            return sum(map(_file_size, [self.path / name, *inside]))
        from pyarrow.fs import FileSelector

        system, path = self._remote(name)
        if (info := system.get_file_info(path)).is_file:
            return info.size
        return sum(found.size or 0 for found in system.get_file_info(FileSelector(path, True, recursive=True)))

    def make_durable(self) -> None:
        """Wait until this folder and its files would outlast a power cut. In an object store they already do."""
        if self.path:
            for path in [*(self.path / name for name in self.names()), self.path, self.path.parent]:
                patiently(partial(_sync, path), self.location)

    def look_again(self) -> None:
        """NFS remembers that a name was not there, until the folder above it is listed."""
        if self.path:
            for folder in (self.path.parent.parent, self.path.parent, self.path):
                with suppress(OSError), without_waiting():
                    Store(folder).names()

    def _open(self, name: str) -> IO[bytes]:
        if self.path:
            return (self.path / name).open("rb")
        system, path = self._remote(name)
        return system.open_input_file(path)  # A stream would be read in requests of 16 KiB.

    def _read(self, name: str, start: int, length: int | None) -> bytes:
        if self.path and length is None and not start:
            return (self.path / name).read_bytes()
        with self._open(name) as file:
            left = max(file.seek(0, os.SEEK_END) - start, 0)  # A read sets aside as much memory as it is asked for.
            if not left:
                return b""
            file.seek(start)
            return file.read(left if length is None else min(length, left))

    def _status(self, name: str) -> FileStatus | None:
        if self.path:
            try:
                found = (self.path / name).stat()
            except (FileNotFoundError, NotADirectoryError):
                return None
            return FileStatus(found.st_size, found.st_mtime_ns)
        system, path = self._remote(name)
        info = system.get_file_info(path)
        return FileStatus(info.size, info.mtime_ns) if info.is_file else None

    def _write(self, name: str, content: Content, durable: bool) -> None:
        with self.writing(name, durable) as file:
            _copy(content, file)

    @contextmanager
    def writing(self, name: str, durable: bool = False) -> Iterator[IO[bytes]]:
        """A file to write from start to end. It waits out no outage, as only the caller can begin again.

        pyarrow cannot call off an upload, so an error of the caller's own leaves a short file in an object store.
        """
        if self.path is None:
            system, path = self._remote(name)
            with (
                system.open_output_stream(path, compression=None) as stream,
                writing_in_chunks(partial(_upload, stream)) as upload,
            ):
                yield upload
            return
        target = self.path / name
        draft = target.with_name(f".{uuid.uuid4().hex}.part")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(target)
        except BaseException:
            with suppress(OSError):
                draft.unlink()
            raise
        if durable:
            _sync(target.parent)

    def _names(self, folder: str) -> list[str]:
        if self.path:
            try:
                return sorted(os.listdir(self.path / folder))
            except (FileNotFoundError, NotADirectoryError):
                return []
        from pyarrow.fs import FileSelector

        system, path = self._remote(folder)
        return sorted(found.base_name for found in system.get_file_info(FileSelector(path, allow_not_found=True)))

    def _remove(self, name: str) -> None:
        if self.path:
            if (self.path / name).is_dir():
                shutil.rmtree(self.path / name, ignore_errors=True)
            else:
                (self.path / name).unlink(missing_ok=True)
            return
        from pyarrow.fs import FileType

        system, path = self._remote(name)
        kind = system.get_file_info(path).type
        if kind == FileType.Directory:
            system.delete_dir(path)
        elif kind != FileType.NotFound:
            system.delete_file(path)


def _file_size(path: Path) -> int:
    try:
        return path.lstat().st_size if path.is_file() else 0
    except FileNotFoundError:  # A running sweep has just removed it.
        return 0


def _upload(stream: Any, chunk: memoryview) -> None:
    """pyarrow would queue a copy of the whole file."""
    stream.write(chunk)
    if stream.tell() % _UPLOADING_BYTES < len(chunk):
        stream.flush()


def _copy(content: Content, target: IO[bytes]) -> None:
    if isinstance(content, bytes | memoryview):
        target.write(content)
    elif isinstance(content, Blob):
        content.write_to(target)
    else:
        content.seek(0)
        shutil.copyfileobj(content, target)


def _sync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
    finally:
        os.close(descriptor)


@cache
def _filesystem(scheme: str, bucket: str, endpoint: str | None) -> tuple[Any, str]:
    from pyarrow import ArrowException, fs

    try:
        if scheme != "s3":
            return fs.FileSystem.from_uri(f"{scheme}://{bucket}")
        if endpoint:  # Only Amazon can be asked for a bucket's region.
            region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
        else:
            region = fs.resolve_s3_region(bucket)
        # By default a pause of 3 s is a failure, and even the smallest file takes three requests.
        patient = {"connect_timeout": 10, "request_timeout": 60, "allow_delayed_open": True}
        return fs.S3FileSystem(endpoint_override=endpoint, region=region, **patient), bucket
    except (ArrowException, OSError) as error:
        if isinstance(error, OSError) and is_passing(error):
            raise
        raise InputError(f"cannot open {scheme}://{bucket}: {error}. Use a folder, or an s3:// or gs:// URI.") from None
