"""`tensor`: estimate each sample's methylation in each cell type."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Unpack

import numpy as np
import pandas as pd

from jaxtca.data.aliases import BetasLike, MissingCodes, PathLike, SitesLike, TableLike
from jaxtca.data.cohort import SiteIndexer
from jaxtca.data.dataset import MethylationDataset
from jaxtca.data.result_metadata import ResultMetadata, build_result_metadata
from jaxtca.diagnostics import Diagnostics
from jaxtca.engine import Engine, EngineOptions, take_sites
from jaxtca.errors import InputError
from jaxtca.io.input_files import track_input_files
from jaxtca.io.write.atomic import validate_output_path
from jaxtca.io.write.result_kinds import ResultKind
from jaxtca.messages import Parameter, format_name_list
from jaxtca.resources import get_free_memory_bytes
from jaxtca.tca.model import Model, validate_model
from jaxtca.tca.posterior import TensorRequest, TensorSiteInputs, compute_tensor_block

if TYPE_CHECKING:
    import xarray as xr

# "mean", and optionally "sd" and "covariance", with sites first; and "clipped", a count by site.
type TensorArrays = dict[str, np.ndarray]


@track_input_files
def tensor(
    model: Model,
    betas: BetasLike,
    *,
    sites: SitesLike | None = None,
    clip: bool = True,
    covariate_effects: bool = True,
    sd: bool = False,
    covariance: bool = False,
    fractions: TableLike | None = None,
    samples: TableLike | None = None,
    missing_codes: MissingCodes = None,
    out: PathLike | None = None,
    format: str = "zarr",
    overwrite: bool = False,
    **options: Unpack[EngineOptions],
) -> "xr.DataArray | xr.Dataset | None":
    """Compute the posterior mean of methylation by site, sample and cell type (equation 11).

    Where a beta is missing, the result is the prior mean. At a site without a fit, it is NaN.

    Args:
        model: The result of `fit` or `load`.
        betas: Sites × samples, as for `fit`.
        sites: The site IDs, in the order of the result. By default, all that the model and the
            betas share.
        clip: Whether to clip to [0, 1], unless the model is of unbounded data. `attrs["clipped"]`
            counts the clipped values.
        covariate_effects: If false, every sample is evaluated at the cohort's mean cell covariates.
            The effects of global covariates are removed either way.
        sd: Whether to return a Dataset of "mean" and the posterior standard deviation "sd".
        covariance: Whether to return a Dataset of "mean" and the posterior "covariance" S_ij
            (equation 9), which has the additional axis "other_cell_type".
        fractions: The fractions of new samples, to which the model was not fitted.
        samples: The sample sheet of those new samples, if the model has covariates.
        missing_codes: Values of that sheet that encode "missing".
        out: A path to which the tensor is streamed, instead of being held in memory.
        format: The format of `out`: "zarr", or a directory with one table per cell type: "tsv",
            "csv", "tsv.gz", "csv.gz" or "parquet".
        overwrite: Whether an existing `out` may be replaced.
        **options: The keywords of `jaxtca.engine.Engine`, such as `precision` and `device`.

    Returns:
        An `xarray.DataArray`; with `sd` or `covariance`, an `xarray.Dataset`; with `out`, None.

    Raises:
        InputError: If the model clearly does not describe `betas`, a requested site is absent, the
            tensor does not fit in memory, or `out` may not be replaced.

    Example:
        >>> methylation = jaxtca.tensor(model, cohort.betas)
        >>> methylation.dims, methylation.shape
        (('site', 'sample', 'cell_type'), (200, 120, 3))
    """
    validate_model(model)
    if out is not None:
        validate_output_path(out, overwrite, ResultKind.TENSOR)
    engine = Engine(**options)
    diagnostics = Diagnostics()
    if fractions is not None:
        dataset, indexer = model.open_new_samples(
            betas, fractions, samples, diagnostics, sites, missing_codes
        )
    elif samples is not None:
        raise InputError(
            "New samples need their ", Parameter("fractions"), " as well as their sheet."
        )
    else:
        dataset, indexer = model.open_dataset(betas, diagnostics, sites)
    _report_unfitted_sites(model.status.iloc[indexer.cohort_rows], diagnostics)

    clip = clip and dataset.bounded
    tensor_pass = _TensorPass(
        engine,
        model,
        dataset,
        indexer,
        covariate_effects=covariate_effects,
        clip=clip,
        sd=sd,
        covariance=covariance,
    )
    settings = {"clip": clip, "covariate_effects": covariate_effects, "model": model.provenance}
    if out is not None:
        metadata = build_result_metadata("tensor", diagnostics, engine, **settings)
        _report_clipping(tensor_pass.write_arrays(out, format, metadata, overwrite), diagnostics)
        return None

    import xarray as xr

    arrays = tensor_pass.compute_arrays()
    clipped_count = int(arrays.pop("clipped").sum(dtype=float))
    _report_clipping(clipped_count, diagnostics)
    dimensions = list(tensor_pass.axes)
    variables = {name: (dimensions[: array.ndim], array) for name, array in arrays.items()}
    all_variables = xr.Dataset(variables, tensor_pass.axes)
    result = all_variables if sd or covariance else all_variables["mean"]
    metadata = build_result_metadata("tensor", diagnostics, engine, **settings)
    return result.assign_attrs(metadata, clipped=clipped_count)


class _TensorPass:
    """One pass over the indexed sites of a dataset, into memory or to disk."""

    def __init__(
        self,
        engine: Engine,
        model: Model,
        dataset: MethylationDataset,
        indexer: SiteIndexer,
        *,
        covariate_effects: bool,
        clip: bool,
        sd: bool,
        covariance: bool,
    ) -> None:
        self.engine = engine
        self.matrix = dataset.matrix
        self.rows = indexer.matrix_rows
        sample_arrays, parameters = model.build_arrays(dataset.design, indexer.cohort_rows)
        self.request = TensorRequest(
            sample_arrays, bool(covariate_effects), bool(clip), bool(sd), bool(covariance)
        )
        offsets = model.compute_global_offset(indexer.cohort_rows)
        self.site_inputs = TensorSiteInputs(parameters, offsets)
        self.axes: dict[str, pd.Index] = {
            "site": model.mu.index[indexer.cohort_rows],
            "sample": dataset.design.fractions.index,
            "cell_type": model.mu.columns,
        }
        if covariance:
            self.axes["other_cell_type"] = model.mu.columns.rename("other_cell_type")
        sample_count, cell_type_count = dataset.design.fractions.shape
        values_per_estimate = 1 + bool(sd) + cell_type_count * bool(covariance)
        self.values_per_site = sample_count * cell_type_count * values_per_estimate

    def compute_arrays(self) -> TensorArrays:
        """Compute the whole tensor in memory."""
        item_bytes = np.dtype(self.engine.precision).itemsize
        required_bytes = len(self.rows) * self.values_per_site * item_bytes
        free_bytes = get_free_memory_bytes()
        if required_bytes > free_bytes:
            raise InputError(
                f"The tensor takes {required_bytes / 1e9:,.1f} GB, and {free_bytes / 1e9:,.1f} GB "
                "of memory are free. Select fewer ",
                Parameter("sites"),
                ", or write it to disk with ",
                Parameter("out"),
                ".",
            )
        arrays = self.engine.map(
            compute_tensor_block,
            self.matrix,
            self.request,
            self.site_inputs,
            rows=self.rows,
            bytes_per_site=8 * self.values_per_site,
            label="Tensor",
        )
        return _move_sample_axis(arrays)

    def write_arrays(
        self, path: PathLike, format: str, metadata: ResultMetadata, overwrite: bool
    ) -> int:
        """Stream the tensor to `path`, and return the number of clipped values."""
        from jaxtca.io.write.tensor import write_tensor

        axis_labels = ["\0".join(labels) for labels in self.axes.values()]
        inputs = (self.request, self.site_inputs, self.rows, format, axis_labels)
        return write_tensor(
            path,
            self.axes,
            self._stream_blocks,
            format=format,
            metadata=metadata,
            overwrite=overwrite,
            checkpoint=self.engine.open_checkpoint(compute_tensor_block, self.matrix, *inputs),
        )

    def _stream_blocks(self, first_site: int) -> Iterator[TensorArrays]:
        blocks = self.engine.stream(
            compute_tensor_block,
            self.matrix,
            self.request,
            take_sites(self.site_inputs, slice(first_site, None)),
            rows=self.rows[first_site:],
            bytes_per_site=8 * self.values_per_site,
            label="Tensor",
        )
        return (_move_sample_axis(arrays) for _, arrays in blocks)


def _move_sample_axis(arrays: TensorArrays) -> TensorArrays:
    """Move the sample axis from the last position to the second."""
    return {
        name: array if name == "clipped" else np.moveaxis(array, -1, 1)
        for name, array in arrays.items()
    }


def _report_unfitted_sites(status: pd.Series, diagnostics: Diagnostics) -> None:
    if len(site_ids := status.index[status != "ok"]):
        diagnostics.record_warning(
            "sites_without_fit",
            f"{len(site_ids):,} sites are NaN, as the model has no fit: "
            f"{format_name_list(site_ids, 3)}.",
            item_count=len(site_ids),
        )


def _report_clipping(clipped_count: int, diagnostics: Diagnostics) -> None:
    if clipped_count:
        diagnostics.record_warning(
            "tensor_values_clipped",
            f"Clipped {clipped_count:,} values to [0, 1].",
            item_count=clipped_count,
        )
