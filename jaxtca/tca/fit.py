"""`fit`: estimate a TCA model from betas, fractions and a sample sheet."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Unpack

import numpy as np
import pandas as pd

from jaxtca.data.aliases import (
    BetasLike,
    CellTypes,
    CovariatesLike,
    MissingCodes,
    Scale,
    SitesLike,
    TableLike,
)
from jaxtca.data.cohort import prepare_cohort, validate_cell_type_mapping
from jaxtca.data.dataset import FRACTIONS, MethylationDataset, open_dataset
from jaxtca.data.result_metadata import build_result_metadata, label_statuses
from jaxtca.diagnostics import Diagnostics
from jaxtca.engine import Engine, EngineOptions
from jaxtca.errors import InputError
from jaxtca.io.input_files import track_input_files
from jaxtca.messages import Parameter
from jaxtca.tca.estimation import FitMethod, estimate_parameters
from jaxtca.tca.model import Model
from jaxtca.tca.model_contents import build_gamma_columns
from jaxtca.tca.refit import refit_cell_fractions


@dataclass(frozen=True, kw_only=True, eq=False)
class FitOptions:
    """The keywords of `fit` that specify the model. They are validated on construction."""

    cell_covariates: CovariatesLike = None
    global_covariates: CovariatesLike = None
    method: FitMethod = "shrunk"
    tau: float | None = None
    constrain_mu: bool = False
    refit_fractions: bool = False
    refit_sites: SitesLike | None = None
    limit_to: CellTypes | None = None
    merge_cell_types: CellTypes | None = None
    scale: Scale = "beta"
    missing_codes: MissingCodes = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.method not in ("shrunk", "ml"):
            raise InputError(
                Parameter("method"), f" must be 'shrunk' or 'ml', not {self.method!r}."
            )
        if self.tau is not None and not (isinstance(self.tau, Real) and 0 <= self.tau < np.inf):
            raise InputError(
                Parameter("tau"), f" must be a number of at least 0, not {self.tau!r}."
            )
        if self.constrain_mu and self.scale == "unbounded":
            raise InputError(
                Parameter("constrain_mu"),
                " bounds μ to [0, 1], which conflicts with ",
                Parameter("scale", "unbounded"),
                ".",
            )
        if self.refit_sites is not None and not self.refit_fractions:
            raise InputError(
                Parameter("refit_sites"), " requires ", Parameter("refit_fractions", True), "."
            )
        validate_cell_type_mapping("limit_to", self.limit_to)
        validate_cell_type_mapping("merge_cell_types", self.merge_cell_types)


@track_input_files
def fit(
    betas: BetasLike,
    fractions: TableLike,
    samples: TableLike | None = None,
    *,
    cell_covariates: CovariatesLike = None,
    global_covariates: CovariatesLike = None,
    method: FitMethod = "shrunk",
    tau: float | None = None,
    constrain_mu: bool = False,
    refit_fractions: bool = False,
    refit_sites: SitesLike | None = None,
    limit_to: CellTypes | None = None,
    merge_cell_types: CellTypes | None = None,
    scale: Scale = "beta",
    missing_codes: MissingCodes = None,
    seed: int = 0,
    **options: Unpack[EngineOptions],
) -> Model:
    """Fit the TCA model at every site.

    The inputs are aligned by sample ID. Samples that have failed, or that lack fractions or a
    covariate, are excluded and listed in the model's `notes`.

    Args:
        betas: Sites × samples: a DataFrame, an array, a path, or the result of `open_matrix`.
        fractions: Samples × cell types: a DataFrame, an array or a path.
        samples: The sample sheet. By default, the one stored with the betas, if any.
        cell_covariates: Covariates with a separate effect in each cell type (C1): a formula over
            the sheet such as "age + sex", a table by sample, or a list of names and tables.
        global_covariates: Covariates with one effect on the bulk value (C2), such as the plate, in
            the same forms.
        method: "shrunk" estimates priors across sites. "ml" is the paper's maximum likelihood.
        tau: The standard deviation of the measurement noise. By default, it is estimated.
        constrain_mu: Whether to keep μ in [0, 1] by solving the bounded problem, in float64.
        refit_fractions: Whether to re-estimate the fractions on informative sites first.
        refit_sites: The IDs of those sites. By default, ReFACTor selects them.
        limit_to: The cell types in which a cell covariate has an effect:
            `{"age": ["CD4T", "CD8T"]}`.
        merge_cell_types: Cell types to treat as one: `{"Gran": ["Neu", "Eos"]}`.
        scale: "beta"; "m" or "percent", which are converted; or "unbounded" for other data.
        missing_codes: Values of the sheet that encode "missing", for all columns or by column.
        seed: Selects the sites from which τ and the priors are estimated in a large matrix.
        **options: The keywords of `jaxtca.engine.Engine`, such as `precision` and `device`.

    Returns:
        The fitted model.

    Raises:
        InputError: If an option is invalid, the inputs share no sample, the values are not on
            `scale`, or the samples cannot identify the design.

    Example:
        >>> inputs = cohort.betas, cohort.fractions, cohort.samples
        >>> fitted = jaxtca.fit(*inputs, cell_covariates="age")
        >>> fitted.mu.shape
        (200, 3)
    """
    fit_options = FitOptions(
        cell_covariates=cell_covariates,
        global_covariates=global_covariates,
        method=method,
        tau=tau,
        constrain_mu=constrain_mu,
        refit_fractions=refit_fractions,
        refit_sites=refit_sites,
        limit_to=limit_to,
        merge_cell_types=merge_cell_types,
        scale=scale,
        missing_codes=missing_codes,
        seed=seed,
    )
    if fractions is None:
        raise InputError(
            "The fit needs ",
            Parameter("fractions"),
            ". `estimate_fractions` estimates them from a reference panel.",
        )
    engine = Engine(**options)
    diagnostics = Diagnostics()
    tables = {FRACTIONS: fractions}
    dataset = open_dataset(betas, diagnostics, samples=samples, tables=tables, scale=scale)
    return fit_dataset(dataset, fit_options, engine, diagnostics)


def fit_dataset(
    dataset: MethylationDataset, options: FitOptions, engine: Engine, diagnostics: Diagnostics
) -> Model:
    """Fit the model to the complete cases of a validated dataset.

    The model's notes are all that `diagnostics` holds by the end of the fit.
    """
    if options.constrain_mu:
        engine = replace(engine, precision="float64")
    cohort, dataset = prepare_cohort(
        dataset,
        diagnostics,
        cell_covariates=options.cell_covariates,
        global_covariates=options.global_covariates,
        limit_to=options.limit_to,
        merge_cell_types=options.merge_cell_types,
        missing_codes=options.missing_codes,
    )
    design = cohort.design.reduce_to_full_rank(diagnostics)
    refit = None
    if options.refit_fractions:
        refit = refit_cell_fractions(
            engine,
            dataset.matrix,
            design,
            diagnostics,
            sites=options.refit_sites,
            tau=options.tau,
            bounded=dataset.bounded,
        )
        cohort = replace(cohort, design=replace(cohort.design, fractions=refit.fractions))
        design = cohort.design.reduce_to_full_rank(Diagnostics(quiet=True))
    estimates, tau = estimate_parameters(
        engine,
        dataset.matrix,
        design,
        method=options.method,
        tau=options.tau,
        bounded=dataset.bounded,
        constrain_mu=options.constrain_mu,
        seed=options.seed,
    )

    status = label_statuses(estimates.status, cohort.sites, diagnostics)
    metadata = build_result_metadata(
        "fit",
        diagnostics,
        engine,
        cell_covariates=cohort.cell_terms,
        global_covariates=cohort.global_terms,
        refit_fractions=options.refit_fractions,
        limit_to=options.limit_to,
        merge_cell_types=cohort.merged,
        scale=dataset.scale,
        method=options.method,
        tau=options.tau,
        constrain_mu=options.constrain_mu,
        seed=options.seed,
    )

    def label_sites(values: np.ndarray, columns: pd.Index) -> pd.DataFrame:
        return pd.DataFrame(values, cohort.sites, columns, copy=False)

    gamma_columns = build_gamma_columns(design.cell.columns, cohort.cell_types)
    return Model(
        mu=label_sites(estimates.mu, cohort.cell_types),
        sigma=label_sites(estimates.sigma, cohort.cell_types),
        common_sigma=label_sites(estimates.common_sigma, cohort.cell_types),
        gamma=label_sites(estimates.gamma, gamma_columns),
        delta=label_sites(estimates.delta, design.global_.columns),
        tau=tau,
        log_likelihood=pd.Series(estimates.log_likelihood, cohort.sites, name="log_likelihood"),
        status=status,
        cohort=cohort,
        refit=refit,
        method=options.method,
        **metadata,
    )
