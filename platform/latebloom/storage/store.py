"""A folder on a disk or in an object store, whose files appear whole or not at all."""

import os
import re
import shutil
import uuid
from functools import cache
from pathlib import Path
from typing import Any

from latebloom.errors import InputError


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

    def _remote(self, name: str) -> tuple[Any, str]:
        scheme, rest = self.location.split("://", 1)
        bucket, _, inside = rest.partition("/")
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        system, root = _filesystem(scheme, bucket, endpoint)
        return system, "/".join(part for part in (root, inside, name) if part)

    def read(self, name: str) -> bytes:
        """Raises FileNotFoundError."""
        if self.path:
            return (self.path / name).read_bytes()
        system, path = self._remote(name)
        with system.open_input_file(path) as file:  # A stream would be read in requests of 16 KiB.
            return file.read()

    def write(self, name: str, content: bytes | memoryview, durable: bool = False) -> None:
        """`durable` waits for the disk, so that the file also outlasts a power cut."""
        if self.path is None:
            system, path = self._remote(name)
            with system.open_output_stream(path, compression=None) as stream:
                stream.write(content)
            return
        target = self.path / name
        draft = target.with_name(f".{uuid.uuid4().hex}.part")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(content)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(target)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise

    def names(self, folder: str = "") -> list[str]:
        """What is directly inside; nothing if there is no such folder."""
        if self.path:
            if not (self.path / folder).is_dir():
                return []
            return sorted(os.listdir(self.path / folder))
        from pyarrow.fs import FileSelector

        system, path = self._remote(folder)
        return sorted(found.base_name for found in system.get_file_info(FileSelector(path, allow_not_found=True)))

    def remove(self, name: str) -> None:
        """Remove a file or a folder, if it is there."""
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
        raise InputError(f"cannot open {scheme}://{bucket}: {error}. Use a folder, or an s3:// or gs:// URI.") from None
