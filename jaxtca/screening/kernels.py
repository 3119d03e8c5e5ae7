"""The normal kernels that all sites share, and their file format."""

import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import log_ndtr, ndtr

from jaxtca.data.aliases import PathLike
from jaxtca.errors import InputError
from jaxtca.io.input_files import Provenance, track_input_files
from jaxtca.io.table_reader import read_table
from jaxtca.io.write.archive import read_archive, write_archive
from jaxtca.messages import format_name_list

MAX_KERNELS = 64

# Further from [0, 1], a truncated density is a ratio of two numbers that underflow in float32.
_MAX_MEAN_OFFSET_IN_SDS = 30

_FORMAT_NAME = "kernels"
_FORMAT_VERSION = 1
# From the keys of a saved file, which never change, to the attributes that they hold.
_COLUMN_ATTRIBUTES = {"mean": "mean", "sd": "sd", "alpha": "alpha"}
_FIELD_ATTRIBUTES = {"bounded": "bounded", "notes": "notes", "provenance": "provenance"}
_PARAMETER_TABLE_KEY = "kernels"
_HELD_OUT_TABLE_KEY = "held_out"


@dataclass(eq=False, repr=False, init=False)
class Kernels:
    """Normal kernels, and the Dirichlet prior on each site's mixture weights.

    `fit_kernels` estimates them, and `screen` takes them as `kernels`.

    Args:
        mean: The mean of each of 2 to 64 kernels, before truncation.
        sd: The standard deviations before truncation, or one value for all kernels.
        alpha: The Dirichlet parameters, or one value for all kernels.
        bounded: Whether the kernels are truncated to [0, 1].

    Attributes:
        mean: Each kernel's mean, before truncation.
        sd: Each kernel's standard deviation, before truncation.
        alpha: Each kernel's Dirichlet parameter.
        bounded: Whether the kernels are truncated to [0, 1].
        held_out: If `fit_kernels` chose the number of kernels, a table by `n_kernels` of the mean
            held-out `log_density` and the `se` of its difference from the best. Otherwise None.
        notes: The warnings of the fit, as text without sample IDs.
        provenance: The versions, options and seed of the fit.

    Raises:
        InputError: If a value is not finite, the lengths differ, `sd` or `alpha` is not positive,
            or a bounded kernel lies more than 30 standard deviations outside [0, 1].

    Example:
        >>> kernels = jaxtca.Kernels(mean=[0.1, 0.5, 0.9], sd=0.1, alpha=0.5)
        >>> len(kernels), list(kernels.table)
        (3, ['mean', 'sd', 'alpha'])
    """

    mean: np.ndarray
    sd: np.ndarray
    alpha: np.ndarray
    bounded: bool
    held_out: pd.DataFrame | None = None
    notes: list[str] = field(default_factory=list)
    provenance: dict[str, Any] = field(default_factory=dict)

    def __init__(
        self, mean: ArrayLike, sd: ArrayLike, alpha: ArrayLike, *, bounded: bool = True
    ) -> None:
        self.mean = _convert_to_floats(mean, "mean")
        if self.mean.ndim != 1 or not 2 <= len(self.mean) <= MAX_KERNELS:
            raise InputError(
                f"The kernels' mean must have 2 to {MAX_KERNELS} values, one for each kernel, "
                f"but has shape {self.mean.shape}."
            )
        self.sd = _broadcast_positive(sd, "sd", len(self.mean))
        self.alpha = _broadcast_positive(alpha, "alpha", len(self.mean))
        self.bounded = bool(bounded)
        self.notes = []
        self.provenance = {}
        is_distant = np.abs(self.mean - 0.5) > 0.5 + _MAX_MEAN_OFFSET_IN_SDS * self.sd
        if self.bounded and is_distant.any():
            raise InputError(
                f"The kernel with mean {self.mean[is_distant][0]:g} lies more than "
                f"{_MAX_MEAN_OFFSET_IN_SDS} sd outside [0, 1]. For data that are not betas, "
                "use unbounded kernels: `Kernels(mean, sd, alpha, bounded=False)`."
            )

    def __len__(self) -> int:
        return len(self.mean)

    def __repr__(self) -> str:
        support = "truncated to [0, 1]" if self.bounded else "unbounded"
        choice = "" if self.held_out is None else ", their number chosen by held-out log-density"
        return f"<Kernels: {len(self)} normals, {support}{choice}>\n{self.table.round(4)}"

    @property
    def table(self) -> pd.DataFrame:
        """The columns `mean`, `sd` and `alpha`, with a row for each kernel."""
        columns = {key: getattr(self, name) for key, name in _COLUMN_ATTRIBUTES.items()}
        return pd.DataFrame(columns).rename_axis("kernel")

    @property
    def log_peak(self) -> np.ndarray:
        """The constants in log f_k(x) = log_peak_k − ((x − mean_k) / sd_k)² / 2."""
        log_peak = -np.log(self.sd * np.sqrt(2 * np.pi))
        if not self.bounded:
            return log_peak
        # Reflected about 1/2, the mass in [0, 1] is a difference of lower tails, which are precise.
        mean = np.maximum(self.mean, 1 - self.mean)
        upper = log_ndtr((1 - mean) / self.sd)
        lower = log_ndtr(-mean / self.sd)
        return log_peak - upper - np.log(-np.expm1(lower - upper))

    def log_density(self, x: ArrayLike) -> np.ndarray:
        """Evaluate each kernel's log-density.

        Args:
            x: Values of any shape.

        Returns:
            The log-densities, with kernels on a new last axis: −∞ outside the support.

        Example:
            >>> jaxtca.Kernels([0.2, 0.8], 0.1, 1).log_density([0.1, 0.5, 0.9]).shape
            (3, 2)
        """
        values = np.asarray(x, np.float64)[..., None]
        log_density = self.log_peak - ((values - self.mean) / self.sd) ** 2 / 2
        return np.where(self.bounded & ((values < 0) | (values > 1)), -np.inf, log_density)

    def density(self, x: ArrayLike) -> np.ndarray:
        """Evaluate each kernel's density.

        Args:
            x: Values of any shape.

        Returns:
            The densities, with kernels on a new last axis.

        Example:
            >>> jaxtca.Kernels([0.2, 0.8], 0.1, 1).density(0.5).shape
            (2,)
        """
        return np.exp(self.log_density(x))

    def compute_cdf(self, x: ArrayLike) -> np.ndarray:
        """Evaluate each kernel's cumulative distribution function.

        Args:
            x: Values of any shape.

        Returns:
            The probabilities, with kernels on a new last axis.

        Example:
            >>> np.allclose(jaxtca.Kernels([0.2, 0.8], 0.1, 1).compute_cdf(1), 1)
            True
        """
        values = np.asarray(x, np.float64)[..., None]
        if not self.bounded:
            return ndtr((values - self.mean) / self.sd)
        # Reflected about 1/2 where the mean is low, so that only lower tails are subtracted.
        sign = np.where(self.mean < 0.5, -1, 1)
        at_zero, at_values, at_one = (
            ndtr(sign * (point - self.mean) / self.sd) for point in (0, values.clip(0, 1), 1)
        )
        return (at_values - at_zero) / (at_one - at_zero)

    def build_grid(self, size: int = 401) -> np.ndarray:
        """Build an evenly spaced grid for plotting densities.

        Args:
            size: The number of points.

        Returns:
            Points that span [0, 1], or four standard deviations around all unbounded kernels.

        Example:
            >>> jaxtca.Kernels([0.2, 0.8], 0.1, 1).build_grid(11).shape
            (11,)
        """
        if self.bounded:
            return np.linspace(0, 1, size)
        return np.linspace((self.mean - 4 * self.sd).min(), (self.mean + 4 * self.sd).max(), size)

    @track_input_files
    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the kernels to one file, which `Kernels.load` reads.

        Args:
            path: The file to write.
            overwrite: Replace an existing file.

        Raises:
            InputError: If `path` exists and `overwrite` is false.

        Example:
            >>> jaxtca.Kernels([0.2, 0.8], 0.1, 1).save("two-kernels")
        """
        fields = {key: getattr(self, name) for key, name in _FIELD_ATTRIBUTES.items()}
        tables = {_PARAMETER_TABLE_KEY: self.table}
        if self.held_out is not None:
            tables[_HELD_OUT_TABLE_KEY] = self.held_out
        write_archive(path, _FORMAT_NAME, _FORMAT_VERSION, fields, tables, overwrite=overwrite)

    @classmethod
    @track_input_files
    def load(cls, path: PathLike, *, bounded: bool = True) -> "Kernels":
        """Read saved kernels, or a table with the columns `mean`, `sd` and `alpha`.

        Args:
            path: A file that `save` wrote, or a table in any supported format.
            bounded: Whether the kernels of a table are truncated to [0, 1]. A saved file records
                this itself.

        Returns:
            The kernels.

        Raises:
            InputError: If the file cannot be read, lacks a column, or holds invalid values.

        Example:
            >>> jaxtca.Kernels([0.2, 0.8], 0.1, 1).save("two-kernels")
            >>> len(jaxtca.Kernels.load("two-kernels"))
            2
        """
        if zipfile.is_zipfile(Path(path).expanduser()) and Path(path).suffix != ".xlsx":
            fields, tables = read_archive(path, _FORMAT_NAME, _FORMAT_VERSION)
        else:
            fields, tables = {}, {_PARAMETER_TABLE_KEY: read_table(path).reset_index()}
        table = tables.get(_PARAMETER_TABLE_KEY, pd.DataFrame())
        table = table.rename(columns=lambda column: str(column).lower())
        if missing_keys := [key for key in _COLUMN_ATTRIBUTES if key not in table]:
            raise InputError(
                f"{path} holds no kernels: it lacks the columns {format_name_list(missing_keys)}."
            )
        parameters = {name: table[key] for key, name in _COLUMN_ATTRIBUTES.items()}
        attributes = {name: fields[key] for key, name in _FIELD_ATTRIBUTES.items() if key in fields}
        kernels = cls(**parameters, bounded=attributes.get("bounded", bounded))
        kernels.held_out = tables.get(_HELD_OUT_TABLE_KEY)
        kernels.notes = attributes.get("notes", [])
        kernels.provenance = Provenance(attributes.get("provenance"))
        return kernels


def _convert_to_floats(values: ArrayLike, name: str) -> np.ndarray:
    try:
        floats = np.array(values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"The kernels' {name} must be numeric: {error}.") from error
    if not np.isfinite(floats).all():
        raise InputError(f"The kernels' {name} has a missing or infinite value.")
    return floats


def _broadcast_positive(values: ArrayLike, name: str, kernel_count: int) -> np.ndarray:
    """Validate a positive parameter, and return one value for each kernel."""
    floats = _convert_to_floats(values, name)
    if floats.shape not in ((), (kernel_count,)):
        raise InputError(
            f"There are {kernel_count} kernel means, but {floats.size} values of {name}."
        )
    if (floats <= 0).any():
        raise InputError(f"The kernels' {name} must be positive, not {floats.min():g}.")
    return np.full(kernel_count, floats)
