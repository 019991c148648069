"""Reads a Parquet file a column at a time. It may be compressed a thousandfold, so it is never unpacked whole."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from latebloom.errors import InputError

MAX_ROWS = 10_000_000
_BATCH_ROWS = 4096
_CELLS_AT_ONCE = 2_000_000


class ParquetTable:
    def __init__(self, file: BinaryIO | bytes, source: str) -> None:
        self._source = source
        with self._reading():
            self._file = pq.ParquetFile(pa.BufferReader(file) if isinstance(file, bytes) else file, pre_buffer=False)
            self.schema: pa.Schema = self._file.schema_arrow
        self.names: list[str] = self.schema.names
        self.length: int = self._file.metadata.num_rows
        if self.length > MAX_ROWS:
            raise InputError(f"{source} has {self.length:,} rows, and the limit is {MAX_ROWS:,}. Keep those needed.")

    def column(self, name: str) -> Iterator[Any]:
        with self._reading():
            for batch in self._file.iter_batches(_BATCH_ROWS, columns=[name], use_threads=False):
                yield from self._only_column(batch, name).to_pylist()

    def records(self, names: Sequence[str], rows: Sequence[int]) -> list[dict[str, Any]]:
        """Some columns of some rows."""
        records: list[dict[str, Any]] = [{} for _ in rows]
        at_once = max(_CELLS_AT_ONCE // max(self.length, 1), 1)
        with self._reading():
            for start in range(0, len(names), at_once):
                group = names[start : start + at_once]
                table = self._file.read(group, use_threads=False).take(pa.array(rows, pa.int64()))
                for name in group:
                    for record, cell in zip(records, self._only_column(table, name).to_pylist(), strict=True):
                        record[name] = cell
        return records

    def _only_column(self, table: pa.Table | pa.RecordBatch, name: str) -> Any:
        if table.schema.get_field_index(name) < 0:
            raise InputError(f'{self._source} must have exactly one column "{name}".')
        return table.column(name)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"cannot read {self._source}: {str(error).rstrip('.')}. Write the file again.") from None
