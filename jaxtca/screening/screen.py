"""`screen`: shared-kernel Bayesian screening for sites whose distribution differs by group."""

import os
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Literal, NamedTuple, Unpack

import numpy as np
import pandas as pd

from jaxtca.confounders.clusters import SUBSAMPLE_SITE_COUNT, ClusterSpec
from jaxtca.confounders.factor_dependence import build_dependence_columns, report_factor_dependence
from jaxtca.confounders.hidden_factors import FactorSelection
from jaxtca.confounders.latent_factors import LatentFactorCount, validate_factor_count
from jaxtca.data.aliases import BetasLike, CovariatesLike, MissingCodes, PathLike, Scale, TableLike
from jaxtca.data.result_metadata import build_result_metadata, redact_metadata
from jaxtca.data.site_mask import select_unmasked_sites
from jaxtca.diagnostics import Diagnostics
from jaxtca.engine import Engine, EngineOptions, select_random_sites
from jaxtca.errors import InputError
from jaxtca.io.genome_builds import Genome
from jaxtca.io.input_files import track_input_files
from jaxtca.messages import Parameter
from jaxtca.screening import tables
from jaxtca.screening.adaptive_sampling import (
    DEFAULT_MAX_SWEEPS,
    INITIAL_SWEEPS,
    AdaptiveSampler,
    BayesFactorEstimates,
)
from jaxtca.screening.design import CovariateAdjuster, ScreenDesign, build_screen_designs
from jaxtca.screening.fit_kernels import derive_site_keys, estimate_kernels
from jaxtca.screening.inputs import GenesLike, read_genes, read_grouped_samples, read_site_positions
from jaxtca.screening.kernels import Kernels
from jaxtca.screening.prior import (
    HypothesisPosterior,
    apply_fixed_prior,
    apply_gene_prior,
    apply_shared_prior,
)
from jaxtca.screening.result import ScreenResult
from jaxtca.screening.spatial import GeometricMeanNormalizer, SpatialPrior, estimate_normalizer

# Sites screened with permuted labels, which estimate the spatial prior's Z to about 5%.
_NULL_SITE_COUNT = 2000
# Far more than is useful: one site would take ten minutes.
_MAX_SWEEPS_LIMIT = 2**24


@track_input_files
def screen(
    betas: BetasLike,
    groups: str | TableLike,
    *,
    samples: TableLike | None = None,
    covariates: CovariatesLike = None,
    fractions: TableLike | None = None,
    clusters: ClusterSpec = "auto",
    hidden_factors: LatentFactorCount = "auto",
    kernels: Kernels | PathLike | None = None,
    prior_equal: float | None = None,
    genes: GenesLike | None = None,
    site_table: PathLike | pd.DataFrame | None = None,
    genome: Genome | None = None,
    keep_masked: bool = False,
    spatial: bool = False,
    method: Literal["gibbs", "nuts"] = "gibbs",
    permutation_check: bool = False,
    tolerance: float = 0.015,
    max_sweeps: int | None = None,
    scale: Scale | None = None,
    missing_codes: MissingCodes = None,
    seed: int = 0,
    **options: Unpack[EngineOptions],
) -> ScreenResult:
    """Compute each site's posterior probability that the groups share one distribution (H0).

    Every distribution is a mixture of the same normal kernels (Lock and Dunson 2015). Under H0 all
    groups share one vector of mixture weights, and under H1 each has its own. The test therefore
    detects differences in variance and shape as well as in mean.

    Args:
        betas: Sites × samples: a table, an array, an open matrix or a path. Values may be missing.
        groups: A Series by sample, an array in the order of the betas, or a column of `samples`,
            with 2 to 32 labels. Samples without a label are excluded.
        samples: The sample sheet.
        covariates: What to adjust for: a formula over the sheet, such as `"age + sex"`, or a table.
        fractions: Samples × cell types, to adjust for cell composition.
        clusters: Columns of the sheet that group related samples. `"auto"` detects them, and None
            treats the samples as independent.
        hidden_factors: The number of unrecorded factors to adjust for. "auto" adjusts for those
            that correlate with the groups, unless the evidence shows them to be effects. It finds
            none in a chosen list: fewer than 2,000 sites with a given `prior_equal`.
        kernels: `Kernels`, or a path that `Kernels.load` reads. By default they are fitted to the
            adjusted values, as by `fit_kernels`.
        prior_equal: P0, the prior probability of H0. By default it is estimated from all sites.
        genes: A Series or table of each site's gene, to estimate a P0 for each gene.
        site_table: An Illumina manifest, or a table of each site's chromosome and position.
        genome: As for `ewas`.
        keep_masked: Also test the sites that `site_table` masks, which are otherwise left out.
        spatial: Share evidence between neighbouring sites, and find `result.runs`. Requires
            `site_table`, or site IDs such as `chr22:17062614`.
        method: `"nuts"` also draws the weights by NUTS, into `result.posterior`. It is slow.
        permutation_check: Also screen with permuted labels, into `result.permuted`.
        tolerance: The Monte Carlo error of `prob_equal` at which a site's sampling stops.
        max_sweeps: The maximum number of sweeps for a site. The default is 4,096.
        scale: `"beta"`, `"m"`, `"percent"` or `"unbounded"`. The default is `"beta"`, or
            `"unbounded"` if the kernels are.
        missing_codes: Values of the sheet that mean "missing", as for `fit`.
        seed: With a site's ID, it determines that site's random draws.
        **options: The engine's options, such as `block_size` and `precision`.

    Returns:
        The result, whose `table` has `prob_equal`, `log_bayes_factor` and `q_value` for each site.

    Raises:
        InputError: If an option is invalid, `genes` is combined with `prior_equal` or `spatial`,
            the values are not on `scale`, there are too few or too many groups, or the groups are
            collinear with the covariates.

    Example:
        >>> kernels = jaxtca.Kernels([0.2, 0.5, 0.8], 0.15, 1)
        >>> result = jaxtca.screen(cohort.betas, "disease", samples=cohort.samples, kernels=kernels)
        >>> list(result.table.columns[:2])
        ['prob_equal', 'log_bayes_factor']
        >>> hits = result.hits()
    """
    engine = Engine(**options)
    diagnostics = Diagnostics()
    max_sweeps = DEFAULT_MAX_SWEEPS if max_sweeps is None else max_sweeps
    _validate_prior_options(prior_equal, genes, spatial)
    _validate_sampler_options(method, tolerance, max_sweeps)
    validate_factor_count(hidden_factors)
    kernels, scale = _resolve_kernels_and_scale(kernels, scale)
    grouped = read_grouped_samples(
        betas,
        groups,
        diagnostics,
        samples=samples,
        covariates=covariates,
        fractions=fractions,
        scale=scale,
        missing_codes=missing_codes,
    )
    site_annotations = read_site_positions(
        site_table, grouped.dataset.sites, genome, spatial, diagnostics
    )
    is_tested = select_unmasked_sites(site_annotations, keep_masked, diagnostics)
    grouped = grouped._replace(dataset=grouped.dataset.select_sites(is_tested))
    site_annotations = site_annotations[is_tested]
    sites = grouped.dataset.sites
    site_keys = derive_site_keys(sites, seed)
    site_genes = None if genes is None else read_genes(genes, sites, diagnostics)

    # Factors cannot be told from effects among sites that were chosen for their effects.
    is_chosen_list = prior_equal is not None and len(sites) < SUBSAMPLE_SITE_COUNT
    factor_count = 0 if is_chosen_list and hidden_factors == "auto" else hidden_factors
    design, alternative_designs, factors = build_screen_designs(
        grouped, clusters, factor_count, seed, diagnostics
    )
    adjuster = None
    if design.adjustment is not None:
        adjuster = CovariateAdjuster(design.matrix.samples, design.group_codes, design.adjustment)
    if kernels is None:
        adjust_values = None if adjuster is None else partial(adjuster, engine=engine)
        kernels = estimate_kernels(
            engine, design.matrix, None, grouped.dataset.bounded, seed, diagnostics, adjust_values
        )
    if method == "nuts":
        tables.validate_nuts_size(len(sites), len(grouped.labels.cat.categories), len(kernels))

    inputs = design.build_inputs(kernels)
    sampler = AdaptiveSampler(engine, design.matrix, inputs, site_keys, tolerance, max_sweeps)
    permuted_sampler = sampler
    if spatial or permutation_check:
        permuted_sampler = replace(sampler, inputs=design.permute_labels(inputs, seed))
    normalizer = None
    if spatial:
        null_rows = np.sort(select_random_sites(sites, _NULL_SITE_COUNT, seed))
        null_estimates = permuted_sampler.run_pilot(null_rows)
        normalizer = estimate_normalizer(null_estimates.log_bayes_factor, null_estimates.complexity)
    prior = _HypothesisPrior(prior_equal, site_genes, site_annotations, normalizer)

    def compute_q_values(alternative: ScreenDesign) -> np.ndarray:
        alternative_sampler = replace(sampler, inputs=alternative.build_inputs(kernels))
        estimates = alternative_sampler.sample_to_tolerance(
            partial(prior.compute_posterior, prior.build_spatial_prior())
        )
        table = tables.build_site_table(estimates, sites, Diagnostics(quiet=True))
        return table["q_value"].to_numpy()

    def run_with_metadata(
        sampler: AdaptiveSampler,
        alternatives: dict[FactorSelection, ScreenDesign],
        diagnostics: Diagnostics,
    ) -> ScreenResult:
        result = _run_screen(sampler, kernels, grouped.labels, prior, method, diagnostics)
        result.table = result.table.assign(
            **build_dependence_columns(
                result.table["q_value"].to_numpy(),
                {name: compute_q_values(design) for name, design in alternatives.items()},
            )
        )
        report_factor_dependence(factors, result.table, str(grouped.labels.name), diagnostics)
        metadata = build_result_metadata(
            "screen",
            diagnostics,
            engine,
            groups=grouped.labels.name,
            adjusted_for=grouped.adjusted_for,
            clusters=design.clusters.build_summary(),
            hidden_factors=hidden_factors,
            prior_equal=prior_equal,
            genes=genes is not None,
            spatial=spatial,
            method=method,
            tolerance=tolerance,
            max_sweeps=max_sweeps,
            scale=scale,
            seed=seed,
            kernels=kernels.table.to_dict("list"),
        )
        result.table.attrs |= redact_metadata(metadata)
        return replace(
            result,
            clusters=design.clusters,
            factors=factors.select_factors().reindex(grouped.labels.index),
            factor_decisions=factors.decisions,
            adjuster=adjuster,
            **metadata,
        )

    result = run_with_metadata(sampler, alternative_designs, diagnostics)
    if permutation_check:
        result.permuted = run_with_metadata(permuted_sampler, {}, Diagnostics(quiet=True))
    return result


@dataclass(frozen=True)
class _HypothesisPrior:
    """The options that determine the prior of H0. Only a spatial one has a `normalizer`."""

    prior_equal: float | None
    site_genes: pd.Series | None
    site_annotations: pd.DataFrame
    normalizer: GeometricMeanNormalizer | None

    def build_spatial_prior(self) -> SpatialPrior | None:
        """Build a new spatial prior. It keeps its estimates, so each screen needs its own."""
        if self.normalizer is None:
            return None
        return SpatialPrior(
            chromosome_codes=pd.factorize(self.site_annotations["chromosome"], sort=True)[0],
            positions=self.site_annotations["position"].to_numpy(float, na_value=np.nan),
            id_ranks=self.site_annotations.index.argsort().argsort(),
            prior_equal=self.prior_equal,
            normalizer=self.normalizer,
        )

    def compute_posterior(
        self, spatial_prior: SpatialPrior | None, estimates: BayesFactorEstimates, rows: np.ndarray
    ) -> HypothesisPosterior:
        """Apply the prior to the Bayes factors of the usable sites, which are in `rows`."""
        if not len(rows):
            raise InputError("No site has values within the scale's range in at least two groups.")
        log_bayes_factor = estimates.log_bayes_factor[rows]
        if spatial_prior is not None:
            return spatial_prior.compute_posterior(
                log_bayes_factor, estimates.complexity[rows], rows
            )
        if self.prior_equal is not None:
            return apply_fixed_prior(log_bayes_factor, self.prior_equal)
        if self.site_genes is None:
            return apply_shared_prior(log_bayes_factor)
        gene_codes = self.site_genes.cat.codes.to_numpy()[rows]
        return apply_gene_prior(log_bayes_factor, gene_codes, len(self.site_genes.cat.categories))


def _run_screen(
    sampler: AdaptiveSampler,
    kernels: Kernels,
    labels: pd.Series,
    prior: _HypothesisPrior,
    method: str,
    diagnostics: Diagnostics,
) -> ScreenResult:
    """Run the sampler, and convert its estimates to labelled tables."""
    sites = sampler.matrix.sites
    groups = labels.cat.categories
    spatial_prior = prior.build_spatial_prior()
    estimates = sampler.sample_to_tolerance(partial(prior.compute_posterior, spatial_prior))

    table = tables.build_site_table(estimates, sites, diagnostics)
    weights = tables.compute_mean_weights(estimates, table["prob_equal"])
    table = table.assign(**tables.build_group_columns(estimates, weights, kernels, groups))
    if sampler.inputs.cluster_overlaps or sampler.inputs.adjustment is not None:
        table["design_effect"] = np.asarray(estimates.descriptives.design_effect, float)
    table = table.assign(**prior.site_annotations)
    columns = pd.MultiIndex.from_product([groups, range(len(kernels))], names=["group", "kernel"])
    weight_table = pd.DataFrame(weights.reshape(len(sites), -1), sites, columns)

    result = ScreenResult(table, estimates.posterior.prior_equal, kernels, labels, weight_table)
    if prior.site_genes is not None:
        table["gene"] = prior.site_genes.astype(str)
        result.genes = tables.build_gene_table(estimates, prior.site_genes)
    if spatial_prior is not None:
        result.markov = spatial_prior.markov
        result.runs = tables.build_run_table(table, estimates.usable_rows, spatial_prior)
    if method == "nuts":
        result.posterior = tables.draw_posterior_dataset(estimates, sampler, groups)
    return result


def _validate_probability(name: str, value: float) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise InputError(Parameter(name), f" must be strictly between 0 and 1, not {value!r}.")


def _validate_prior_options(
    prior_equal: float | None, genes: GenesLike | None, spatial: bool
) -> None:
    if genes is not None and (prior_equal is not None or spatial):
        conflict = Parameter("spatial", True) if prior_equal is None else Parameter("prior_equal")
        raise InputError(
            Parameter("genes"), " and ", conflict, " each define the prior. Set one, not both."
        )
    if prior_equal is not None:
        _validate_probability("prior_equal", prior_equal)


def _validate_sampler_options(method: str, tolerance: float, max_sweeps: int) -> None:
    if method not in ("gibbs", "nuts"):
        raise InputError(Parameter("method"), f" must be 'gibbs' or 'nuts', not {method!r}.")
    _validate_probability("tolerance", tolerance)
    if not (isinstance(max_sweeps, Integral) and INITIAL_SWEEPS <= max_sweeps <= _MAX_SWEEPS_LIMIT):
        raise InputError(
            Parameter("max_sweeps"),
            f" must be an integer from {INITIAL_SWEEPS:,} to {_MAX_SWEEPS_LIMIT:,}, "
            f"not {max_sweeps!r}.",
        )


class _KernelsAndScale(NamedTuple):
    kernels: Kernels | None
    scale: Scale


def _resolve_kernels_and_scale(
    kernels: Kernels | PathLike | None, scale: Scale | None
) -> _KernelsAndScale:
    """Load the kernels if they are a path, and take the default scale from them."""
    if kernels is None:
        return _KernelsAndScale(None, scale or "beta")
    if isinstance(kernels, str | os.PathLike):
        kernels = Kernels.load(kernels, bounded=scale != "unbounded")
    if not isinstance(kernels, Kernels):
        raise InputError(
            Parameter("kernels"), f" must be Kernels or a path, not {type(kernels).__name__}."
        )
    if scale == "unbounded" and kernels.bounded:
        raise InputError(
            "The kernels are truncated to [0, 1], which conflicts with ",
            Parameter("scale", "unbounded"),
            ". Fit them on that scale, or use `Kernels(mean, sd, alpha, bounded=False)`.",
        )
    return _KernelsAndScale(kernels, scale or ("beta" if kernels.bounded else "unbounded"))
