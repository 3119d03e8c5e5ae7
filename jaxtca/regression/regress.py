"""`regress`: the paper's tests of a phenotype Y given the bulk methylation X."""

from typing import Unpack

import numpy as np
import pandas as pd

from jaxtca.confounders.clusters import SUBSAMPLE_SITE_COUNT, ClusterSpec, find_clusters
from jaxtca.confounders.factor_dependence import build_dependence_columns, report_factor_dependence
from jaxtca.confounders.groupings import SampleClusters
from jaxtca.confounders.hidden_factors import FactorSelection, find_hidden_factors
from jaxtca.confounders.latent_factors import LatentFactorCount, validate_factor_count
from jaxtca.data.aliases import (
    BetasLike,
    CovariatesLike,
    MissingCodes,
    PhenotypeLike,
    SitesLike,
    TableLike,
)
from jaxtca.data.covariates import read_covariates
from jaxtca.data.phenotype import read_phenotype
from jaxtca.data.result_metadata import build_result_metadata, label_statuses, redact_metadata
from jaxtca.diagnostics import Diagnostics
from jaxtca.engine import Engine, EngineOptions, select_random_sites
from jaxtca.errors import InputError
from jaxtca.io.input_files import track_input_files
from jaxtca.messages import Parameter, format_name_list
from jaxtca.regression.adjustment import AdjustedTest, run_adjusted_test
from jaxtca.regression.hypotheses import CellTypeNames, RegressTest, build_hypotheses
from jaxtca.regression.passes import RegressPassRunner
from jaxtca.regression.phenotype import build_phenotype_basis, estimate_phenotype_correlation
from jaxtca.regression.table import build_result_columns
from jaxtca.resources import limit_blas_threads
from jaxtca.stats.status import SiteStatus
from jaxtca.tca.model import Model, validate_model


@track_input_files
def regress(
    model: Model,
    betas: BetasLike,
    phenotype: PhenotypeLike,
    *,
    covariates: CovariatesLike = None,
    test: RegressTest = "joint",
    null: CellTypeNames = None,
    alternative: CellTypeNames = None,
    two_step: bool = False,
    samples: TableLike | None = None,
    reference: str | None = None,
    sites: SitesLike | None = None,
    clusters: ClusterSpec = "auto",
    hidden_factors: LatentFactorCount = "auto",
    missing_codes: MissingCodes = None,
    **options: Unpack[EngineOptions],
) -> pd.DataFrame:
    """Test each site's cell-type-specific methylation for an effect on a phenotype.

    The phenotype is the response, and is always adjusted for the model's fractions and covariates.
    Effects are maximum-likelihood estimates. P-values come from the two-step regression on the
    estimated tensor, corrected for clusters and for a phenotype that is skewed or has few cases.

    Args:
        model: The result of `fit`, without the phenotype among its covariates.
        betas: Sites × samples: the matrix that the model was fitted to.
        phenotype: A column of the sample sheet, a Series or an array: numeric, or with two levels.
        covariates: Further covariates of the phenotype: a formula, column names or a table.
        test: `"joint"` tests for an effect in any cell type, `"single_effect"` for one effect that
            all share, and `"marginal_conditional"` for each cell type given the others.
            `"marginal"` tests each as if it were the only one, which often identifies the wrong
            cell type. `"custom"` compares `null` with `alternative`.
        null: For a custom test, the cell types that have an effect under the null hypothesis.
        alternative: For a custom test, the cell types that have an effect under the alternative.
        two_step: Estimate effects by least squares on the tensor, not by maximum likelihood.
        samples: A sample sheet with columns that the model's sheet lacks.
        reference: The level of a two-level phenotype that is coded as 0.
        sites: The sites to test. The default is all sites of the model.
        clusters: Columns of the sheet that group related samples, such as a person or a chip.
            `"auto"` detects them, and None treats the samples as independent.
        hidden_factors: The number of unrecorded factors to adjust for. `"auto"` estimates it, and
            omits those that the evidence shows to be effects of the phenotype.
        missing_codes: Values of the sheet that mean "missing".
        **options: The engine's options, such as `block_size` and `precision`.

    Returns:
        A table with a row for each site. Each effect has `effect_<type>` and `se_<type>`, without
        a suffix for a single effect. Each test has `statistic`, `p` and `q`, with the suffix
        `_joint` or `_<type>`. The other columns are `null_log_likelihood`, `log_likelihood`
        (except for marginal tests), `q_direct`, `q_total`, `factor_dependent`, `two_step`, `n` and
        `status`. Its `attrs` hold the `notes`, `provenance`, `clusters`, `hidden_factors` and
        `factor_decisions`.

    Raises:
        InputError: If the phenotype has more than two levels or is determined by the covariates or
            fractions, there are too few samples or clusters for the test, or the betas do not
            match the model.

    Example:
        >>> table = jaxtca.regress(model, cohort.betas, "disease", test="single_effect")
        >>> list(table.columns[:5])
        ['effect', 'se', 'statistic_joint', 'p_joint', 'q_joint']
    """
    engine = Engine(**options)
    diagnostics = Diagnostics()
    validate_model(model)
    validate_factor_count(hidden_factors)
    hypotheses = build_hypotheses(test, model.cohort.cell_types, null, alternative)
    dataset, indexer = model.open_dataset(betas, diagnostics, sites)
    sheet = model.cohort.extend_sheet(samples, diagnostics)
    response = read_phenotype(
        phenotype, sheet, diagnostics, reference=reference, missing_codes=missing_codes
    )
    dataset = dataset.select_samples(response.columns.index)
    complete_cases = read_covariates(
        [covariates],
        dataset.matrix,
        sheet,
        diagnostics,
        missing_codes=missing_codes,
        fractions=dataset.design.fractions,
    )
    dataset = dataset.select_samples(complete_cases.sheet.index)

    design = dataset.design
    basis = build_phenotype_basis(
        response, design, complete_cases, hypotheses.required_df, diagnostics
    )
    phenotype_values = response.columns.loc[dataset.samples].iloc[:, 0]
    y = basis.compute_residuals(phenotype_values.to_numpy() - phenotype_values.mean())

    values = dataset.matrix.read(np.sort(select_random_sites(dataset.sites, SUBSAMPLE_SITE_COUNT)))
    variables = [response.variable] if response.variable else []
    sample_clusters = find_clusters(
        values,
        np.column_stack([basis.vectors, y]),
        complete_cases.sheet,
        clusters,
        diagnostics,
        exclude=variables,
    )
    if sample_clusters:
        diagnostics.log_info(f"Accounting for clusters: {sample_clusters}.")
    residual_df = len(y) - basis.vectors.shape[1]
    effective_df = estimate_phenotype_correlation(y, sample_clusters).efficiency * residual_df
    _validate_effective_df(
        sample_clusters, effective_df, hypotheses.required_df, response.name, test
    )
    with limit_blas_threads():
        factors = find_hidden_factors(
            values,
            np.hstack([basis.vectors, design.build_basis(interactions=True).vectors]),
            phenotype_values.to_numpy()[:, None] - phenotype_values.mean(),
            complete_cases.sheet.drop(columns=variables, errors="ignore"),
            hidden_factors,
            design.fractions.to_numpy(),
        )

    sample_arrays, parameters = model.build_arrays(design, indexer.cohort_rows)
    model_status = model.status.iloc[indexer.cohort_rows]
    runner = RegressPassRunner(
        engine=engine,
        matrix=dataset.matrix,
        rows=indexer.matrix_rows,
        samples=sample_arrays,
        parameters=parameters,
        hypotheses=hypotheses,
        basis=basis.vectors,
        factors=basis.vectors[:, :0],
        bounded=model.cohort.bounded,
        needs_leverages=not two_step,
    )

    def run_test(selection: FactorSelection, least_squares: bool) -> AdjustedTest:
        full_basis = design.build_basis(complete_cases.columns(), factors.select_factors(selection))
        return run_adjusted_test(
            runner, full_basis, phenotype_values, sample_clusters, model_status, least_squares
        )

    decided = run_test("decided", two_step)
    _report_fallbacks(decided, model_status.index, response.name, two_step, diagnostics)
    result = decided.result
    status = label_statuses(result.status, model_status.index, diagnostics)
    columns = build_result_columns(result, decided.tests, hypotheses, decided.phenotype_sd)
    columns |= build_dependence_columns(
        decided.compute_min_q_values(),
        {
            selection: run_test(selection, True).compute_min_q_values()
            for selection in factors.list_alternatives()
        },
    )
    table = pd.DataFrame(columns, status.index).assign(
        two_step=result.is_two_step & (status == "ok"), n=result.observed_count, status=status
    )
    report_factor_dependence(factors, table, response.name, diagnostics)
    metadata = build_result_metadata(
        "regress",
        diagnostics,
        engine,
        phenotype=response.name,
        reference=response.reference,
        covariates=complete_cases.terms,
        test=test,
        null=null,
        alternative=alternative,
        two_step=two_step,
        clusters=clusters,
        hidden_factors=hidden_factors,
        model=model.provenance,
    )
    table.attrs |= redact_metadata(metadata)
    table.attrs["clusters"] = sample_clusters.build_summary()
    table.attrs["hidden_factors"] = factors.select_factors().shape[1]
    table.attrs["factor_decisions"] = factors.build_summary()
    return table


def _validate_effective_df(
    clusters: SampleClusters, effective_df: float, required_df: int, name: str, test: RegressTest
) -> None:
    if clusters and effective_df < required_df:
        cluster_names = format_name_list([grouping.name for grouping in clusters.groupings])
        raise InputError(
            f"The phenotype {name!r} has {effective_df:.0f} effective degrees of freedom given the "
            f"clusters {cluster_names}, but ",
            Parameter("test", test),
            f" requires {required_df}. Move a grouping with a few large clusters to ",
            Parameter("covariates"),
            ", or use ",
            Parameter("test", "single_effect"),
            ".",
        )


def _report_fallbacks(
    test: AdjustedTest, sites: pd.Index, name: str, two_step: bool, diagnostics: Diagnostics
) -> None:
    """Record warnings for a clipped phenotype, and for sites without maximum-likelihood effects."""
    if test.is_clipped:
        diagnostics.record_warning(
            "phenotype_outliers_clipped",
            f"The phenotype {name!r} has outliers, which are clipped for the p-values. A "
            "transformation, such as the logarithm, may give more power.",
        )
    fallback_sites = sites[test.result.is_two_step & (test.result.status == SiteStatus.OK)]
    if len(fallback_sites) and not two_step:
        diagnostics.record_warning(
            "likelihood_unbounded",
            f"The likelihood has no maximum at {len(fallback_sites):,} sites, which have the "
            f"two-step estimates: {format_name_list(fallback_sites, 3)}.",
            item_count=len(fallback_sites),
        )
