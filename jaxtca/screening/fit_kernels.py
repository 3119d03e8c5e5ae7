"""`fit_kernels`: estimation of the shared kernels from a subsample of sites."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple, Unpack

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from jaxtca.data.aliases import BetasLike, Scale
from jaxtca.data.dataset import open_dataset
from jaxtca.data.result_metadata import build_result_metadata, redact_metadata
from jaxtca.diagnostics import Diagnostics
from jaxtca.engine import Engine, EngineOptions, hash_site_ids, select_random_sites
from jaxtca.errors import InputError
from jaxtca.io.input_files import track_input_files
from jaxtca.io.matrix import Matrix
from jaxtca.messages import Parameter
from jaxtca.screening.kernel_sampler import KernelParameters, sample_kernels
from jaxtca.screening.kernels import MAX_KERNELS, Kernels
from jaxtca.stats.status import SiteStatus, check_sites

__all__ = ["Kernels", "fit_kernels"]

type AdjustFunction = Callable[[pd.DataFrame], pd.DataFrame]

# Limits on the cost. With this many values, a common kernel's mean has an error of 0.01 of its sd.
_MAX_SITES = 512
_MAX_VALUES = 512 * 512
_SWEEP_COUNT = 800
_MIN_VALUES = 10
# The likelihood of α has no maximum for one site, and an unstable one for a few.
_MIN_SITES_FOR_ALPHA = 5
# Standardised values are clipped here, so that the square of an outlier is finite in float32.
_MAX_MAGNITUDE = 1e6

# The search for the number of kernels.
_SEARCH_SITE_COUNT = 256
_SEARCH_SWEEP_COUNT = 300
_MAX_SEARCH_KERNELS = 16
_HELD_OUT_PROPORTION = 0.1
_MAX_FITS_WITHOUT_IMPROVEMENT = 3
# Its kernel arrays are padded to a multiple of this, so that it compiles at most two programs.
_KERNEL_COUNT_MULTIPLE = 8


@track_input_files
def fit_kernels(
    betas: BetasLike,
    n_kernels: int | None = None,
    *,
    scale: Scale = "beta",
    seed: int = 0,
    **options: Unpack[EngineOptions],
) -> Kernels:
    """Fit the normal kernels that all sites share, and the Dirichlet prior on a site's weights.

    Runs a Gibbs sampler on a seeded subsample of at most 512 sites and 262,144 values.

    Args:
        betas: Sites × samples: a table, an array, an open matrix or a path.
        n_kernels: The number of kernels, from 2 to 64. The default is the smallest from 2 to 16
            whose held-out log-density is within two standard errors of the best.
        scale: `"beta"`, or `"m"` or `"percent"`, which are converted to betas. These give kernels
            that are truncated to [0, 1]; `"unbounded"` gives untruncated ones.
        seed: The seed of the subsample and of the sampler.
        **options: The engine's options, such as `precision`.

    Returns:
        The posterior mean kernels, sorted by mean. If their number was chosen, `held_out` has
        the held-out log-density of each number that was tried.

    Raises:
        InputError: If an option is invalid, the values are not on `scale`, or the usable sites
            have fewer than 10 values or only one distinct value.

    Example:
        >>> kernels = jaxtca.fit_kernels(cohort.betas[:20], n_kernels=3)
        >>> kernels.table.shape
        (3, 3)
    """
    engine = Engine(**options)
    diagnostics = Diagnostics()
    dataset = open_dataset(betas, diagnostics, scale=scale)
    return estimate_kernels(engine, dataset.matrix, n_kernels, dataset.bounded, seed, diagnostics)


def estimate_kernels(
    engine: Engine,
    matrix: Matrix,
    kernel_count: int | None,
    bounded: bool,
    seed: int,
    diagnostics: Diagnostics,
    adjust_values: AdjustFunction | None = None,
) -> Kernels:
    """Fit kernels to a dataset's matrix, after applying `adjust_values` if it is given."""
    validate_seed(seed)
    _validate_kernel_count(kernel_count)
    earlier_diagnostic_count = len(diagnostics)
    values, keys = _read_training_data(engine, matrix, bounded, seed, adjust_values)
    if len(values) < _MIN_SITES_FOR_ALPHA:
        diagnostics.record_warning(
            "kernel_alpha_fixed",
            f"The kernels' alpha is fixed at 1: {len(values)} sites are too few to estimate it.",
            item_count=len(values),
        )
    origin, unit = (0.0, 1.0) if bounded else _compute_origin_and_unit(values)
    fitter = _KernelFitter(engine, bounded, origin, unit)
    held_out = None
    if kernel_count is not None:
        fitted_count = int(kernel_count)
    else:
        fitted_count, held_out = _choose_kernel_count(
            fitter, values[:_SEARCH_SITE_COUNT], keys[:_SEARCH_SITE_COUNT], seed
        )
        if fitted_count == _MAX_SEARCH_KERNELS:
            diagnostics.record_warning(
                "kernel_search_limit",
                f"The held-out log-density still increases at {fitted_count} kernels, which is "
                "the limit of the search.",
            )
    kernels = fitter.run_sampler(values, keys, fitted_count, fitted_count, _SWEEP_COUNT).kernels
    metadata = build_result_metadata(
        "fit_kernels", diagnostics, engine, n_kernels=kernel_count, bounded=bounded, seed=seed
    )
    kernels.held_out = held_out
    kernels.notes = redact_metadata(metadata)["notes"][earlier_diagnostic_count:]
    kernels.provenance = metadata["provenance"]
    return kernels


def validate_seed(seed: int) -> None:
    """Raise `InputError` unless `seed` is an integer."""
    if not isinstance(seed, Integral):
        raise InputError(Parameter("seed"), f" must be an integer, not {seed!r}.")


def derive_site_keys(sites: pd.Index, seed: int) -> np.ndarray:
    """Derive a random key of two 32-bit words for each site, from its ID and the seed."""
    validate_seed(seed)
    return hash_site_ids(sites, int(seed)).view(np.uint32).reshape(-1, 2)


def _validate_kernel_count(kernel_count: int | None) -> None:
    if kernel_count is None:
        return
    if not (isinstance(kernel_count, Integral) and 2 <= kernel_count <= MAX_KERNELS):
        raise InputError(
            Parameter("n_kernels"),
            f" must be an integer from 2 to {MAX_KERNELS}, not {kernel_count!r}.",
        )


class _KernelFit(NamedTuple):
    kernels: Kernels
    weights: np.ndarray  # sites × kernels


class _KernelTrainingData(NamedTuple):
    values: np.ndarray
    keys: np.ndarray


@dataclass(frozen=True)
class _KernelFitter:
    """Fits kernels to (values − origin) / unit, which spans about [0, 1] as the prior assumes."""

    engine: Engine
    bounded: bool
    origin: float
    unit: float

    def run_sampler(
        self,
        values: np.ndarray,
        keys: np.ndarray,
        kernel_count: int,
        padded_count: int,
        sweep_count: int,
    ) -> _KernelFit:
        """Fit `kernel_count` kernels, sorted by mean, in a program for `padded_count`."""
        standardized = np.clip((values - self.origin) / self.unit, -_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        mean, sd = _initialize_kernels(standardized, kernel_count)
        initial = KernelParameters._make(
            np.pad(parameter, (0, padded_count - kernel_count))
            for parameter in (mean, np.log(sd), np.ones(kernel_count))
        )
        fitted, weights = self.engine.call(
            sample_kernels,
            standardized,
            np.ascontiguousarray(keys.T),
            initial,
            np.array(sweep_count, np.int32),
            self.bounded,
            len(values) >= _MIN_SITES_FOR_ALPHA,
        )
        order = np.argsort(fitted.mean[:kernel_count])
        mean, log_sd, alpha = (parameter[order].astype(float) for parameter in fitted)
        mean = self.origin + self.unit * mean
        sd = self.unit * np.exp(log_sd)
        return _KernelFit(Kernels(mean, sd, alpha, bounded=self.bounded), weights[:, order])


def _read_training_data(
    engine: Engine, matrix: Matrix, bounded: bool, seed: int, adjust_values: AdjustFunction | None
) -> _KernelTrainingData:
    """Read a subsample of usable sites. Sites and samples are selected and ordered by their IDs."""
    rows = select_random_sites(matrix.sites, 2 * _MAX_SITES, int(seed))
    max_sample_count = _MAX_VALUES // min(len(rows), _MAX_SITES)
    columns = select_random_sites(matrix.samples, max_sample_count, int(seed))
    full_rows = matrix.read_scattered(rows)
    values = full_rows[:, columns].astype(float)
    status = engine.call(check_sites, values, 1, bounded).status
    if adjust_values is not None:
        adjusted = adjust_values(pd.DataFrame(full_rows, columns=matrix.samples))
        values = adjusted.to_numpy(float)[:, columns]
    is_usable = np.isin(status, (SiteStatus.OK, SiteStatus.CONSTANT))
    values = values[is_usable][:_MAX_SITES]
    rows = rows[is_usable][:_MAX_SITES]
    observed_values = values[~np.isnan(values)]
    if len(observed_values) < _MIN_VALUES:
        raise InputError(
            f"Fitting kernels requires at least {_MIN_VALUES} values, but the usable sites "
            f"have {len(observed_values)}."
        )
    if observed_values.min() == observed_values.max():
        raise InputError(f"Kernels cannot be fitted: every value is {observed_values[0]:g}.")
    keys = derive_site_keys(matrix.sites[rows], seed)
    return _KernelTrainingData(values.clip(0, 1) if bounded else values, keys)


def _compute_origin_and_unit(values: np.ndarray) -> tuple[float, float]:
    """Return the start and width of the central 99% of the values, or their range if that is 0."""
    lower, upper = np.nanquantile(values, [0.005, 0.995])
    return lower, (upper - lower) or np.nanmax(values) - np.nanmin(values)


def _initialize_kernels(values: np.ndarray, kernel_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return initial means and sds, with a density proportional to the root of the values'.

    Even spacing wastes kernels on empty ranges, and quantiles leave none for intermediate betas.
    """
    quantiles = np.nanquantile(values, np.linspace(0.002, 0.998, 250))
    cumulative_mass = np.append(0, np.cumsum(np.sqrt(np.diff(quantiles) + 1e-12)))
    # The points alternate between the kernels' boundaries and their means.
    target_masses = np.linspace(0, cumulative_mass[-1], 2 * kernel_count + 1)
    points = np.interp(target_masses, cumulative_mass, quantiles)
    return points[1::2], np.maximum(np.diff(points[::2]) / 2, 0.005)


def _choose_kernel_count(
    fitter: _KernelFitter, values: np.ndarray, keys: np.ndarray, seed: int
) -> tuple[int, pd.DataFrame]:
    """Choose the number of kernels by held-out log-density, and return it with that curve."""
    observed_indices = np.flatnonzero(~np.isnan(values))
    held_out_count = int(np.ceil(_HELD_OUT_PROPORTION * len(observed_indices)))
    rng = np.random.default_rng(int(seed) % 2**64)
    held_out_indices = rng.choice(observed_indices, held_out_count, replace=False)
    held_out_rows = held_out_indices // values.shape[1]
    training_values = values.copy()
    training_values.flat[held_out_indices] = np.nan

    scores: list[np.ndarray] = []
    for kernel_count in range(2, _MAX_SEARCH_KERNELS + 1):
        padded_count = kernel_count + -kernel_count % _KERNEL_COUNT_MULTIPLE
        kernels, weights = fitter.run_sampler(
            training_values, keys, kernel_count, padded_count, _SEARCH_SWEEP_COUNT
        )
        log_densities = kernels.log_density(values.flat[held_out_indices])
        scores.append(logsumexp(log_densities, 1, weights[held_out_rows]))
        mean = np.mean(scores, axis=1)
        se = np.std(scores - scores[mean.argmax()], axis=1) / np.sqrt(held_out_count)
        chosen_count = 2 + int(np.argmax(mean >= mean.max() - 2 * se))
        if kernel_count >= chosen_count + _MAX_FITS_WITHOUT_IMPROVEMENT:
            break
    index = pd.RangeIndex(2, kernel_count + 1, name="n_kernels")
    return chosen_count, pd.DataFrame({"log_density": mean, "se": se}, index=index)
