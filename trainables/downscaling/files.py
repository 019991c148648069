"""Reading named numeric arrays from an .npz or NetCDF file, with NaN for what is missing. Nothing is unpickled."""

import zipfile
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import latebloom as lb


def bundled_elevation() -> Path:
    import matplotlib

    return Path(matplotlib.get_data_path(), "sample_data", "jacksboro_fault_dem.npz")


def read_arrays(path: Path, names: Sequence[str]) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except FileNotFoundError:
        raise lb.InputError(f"the grid file {path} does not exist (looked for {path.absolute()}).") from None
    except OSError as error:
        raise lb.InputError(f"the grid file {path} cannot be read: {error.strerror}.") from None
    if not magic.startswith((b"PK", b"CDF", b"\x89HDF")):
        found = "neither an .npz nor a NetCDF file" if magic else "empty"
        raise lb.InputError(f"the grid file {path} is {found}. Write one with numpy.savez(path, name=array).")
    try:
        return _read_npz(path, names) if magic.startswith(b"PK") else _read_netcdf(path, names)
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise lb.InputError(f"the grid file {path} is damaged: {error}. Write or copy it again.") from None


def _read_npz(path: Path, names: Sequence[str]) -> dict[str, np.ndarray]:
    arrays = {}
    with path.open("rb") as raw, np.load(raw, allow_pickle=False) as file:
        _require(path, names, file.files)
        for name in names:
            try:
                values = file[name]
            except ValueError as error:
                raise lb.InputError(f'{path}: "{name}" is not a plain array of numbers. {error}.') from None
            arrays[name] = _numbers(path, name, values)
    return arrays


def _read_netcdf(path: Path, names: Sequence[str]) -> dict[str, np.ndarray]:
    try:
        import netCDF4
    except ImportError:
        raise lb.InputError(f"{path} is NetCDF, which needs an extra: pip install 'latebloom[netcdf]'.") from None
    with netCDF4.Dataset(path.absolute()) as file:
        _require(path, names, file.variables)
        return {name: _numbers(path, name, file[name][...]) for name in names}


def _require(path: Path, names: Sequence[str], present: Collection[str]) -> None:
    listing = f"It has: {', '.join(present) or '(nothing)'}."
    if not names:
        raise lb.InputError(f"task_args.variables must name what to predict in {path}. {listing}")
    for name in names:
        if name not in present:
            raise lb.InputError(f'{path} has no variable "{name}". {listing}')


def _numbers(path: Path, name: str, values: Any) -> np.ndarray:
    if (dtype := np.asarray(values).dtype).kind not in "biuf":
        raise lb.InputError(f'{path}: "{name}" holds {dtype}, not real numbers. Name a numeric grid.')
    numbers = np.ma.filled(values.astype(np.float32), np.nan)
    return np.where(np.isfinite(numbers), numbers, np.float32(np.nan))
