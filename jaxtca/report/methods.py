"""The methods paragraph of a report, with its list of references."""

from enum import Enum

from jaxtca.report.page import ReportSection


class Publication(Enum):
    """A work that a methods paragraph can cite: its in-text citation, and its full reference."""

    TCA = (
        "Rahmani et al. 2019",
        "Rahmani E et al. (2019). Cell-type-specific resolution epigenetics without the need for "
        "cell sorting or single-cell biology. Nature Communications 10:3417.",
    )
    REFACTOR = (
        "Rahmani et al. 2016",
        "Rahmani E et al. (2016). Sparse PCA corrects for cell type heterogeneity in "
        "epigenome-wide association studies. Nature Methods 13:443–445.",
    )
    ROBUST_DECONVOLUTION = (
        "Teschendorff et al. 2017",
        "Teschendorff AE et al. (2017). A comparison of reference-based algorithms for correcting "
        "cell-type heterogeneity in epigenome-wide association studies. BMC Bioinformatics 18:105.",
    )
    CONSTRAINED_PROJECTION = (
        "Houseman et al. 2012",
        "Houseman EA et al. (2012). DNA methylation arrays as surrogate measures of cell mixture "
        "distribution. BMC Bioinformatics 13:86.",
    )
    FALSE_DISCOVERY_RATE = (
        "Benjamini and Hochberg 1995",
        "Benjamini Y, Hochberg Y (1995). Controlling the false discovery rate: a practical and "
        "powerful approach to multiple testing. Journal of the Royal Statistical Society B "
        "57:289–300.",
    )
    SHARED_KERNEL_SCREENING = (
        "Lock and Dunson 2015",
        "Lock EF, Dunson DB (2015). Shared kernel Bayesian screening. Biometrika 102:829–842.",
    )
    ROBUST_REGRESSION = (
        "Huber 1981",
        "Huber PJ (1981). Robust Statistics. Wiley.",
    )
    CAUCHY_COMBINATION = (
        "Liu and Xie 2020",
        "Liu Y, Xie J (2020). Cauchy combination test: a powerful test with analytic p-value "
        "calculation under arbitrary dependency structures. Journal of the American Statistical "
        "Association 115:393–402.",
    )
    EXTREME_DECONVOLUTION = (
        "Bovy et al. 2011",
        "Bovy J, Hogg DW, Roweis ST (2011). Extreme deconvolution: inferring complete "
        "distribution functions from noisy, heterogeneous and incomplete observations. Annals of "
        "Applied Statistics 5:1657–1677.",
    )
    RANDOM_INTERCEPTS = (
        "Laird and Ware 1982",
        "Laird NM, Ware JH (1982). Random-effects models for longitudinal data. Biometrics "
        "38:963–974.",
    )
    CONFOUNDER_ADJUSTMENT = (
        "Wang et al. 2017",
        "Wang J, Zhao Q, Hastie T, Owen AB (2017). Confounder adjustment in multiple hypothesis "
        "testing. Annals of Statistics 45:1863–1894.",
    )
    DIRICHLET_PROCESS = (
        "Ferguson 1973",
        "Ferguson TS (1973). A Bayesian analysis of some nonparametric problems. Annals of "
        "Statistics 1:209–230.",
    )
    TWEEDIE_FORMULA = (
        "Efron 2011",
        "Efron B (2011). Tweedie's formula and selection bias. Journal of the American Statistical "
        "Association 106:1602–1614.",
    )
    POSTERIOR_FDR = (
        "Newton et al. 2004",
        "Newton MA, Noueiry A, Sarkar D, Ahlquist P (2004). Detecting differential gene "
        "expression with a semiparametric hierarchical mixture method. Biostatistics 5:155–176.",
    )
    HIDDEN_MARKOV_MODEL = (
        "Rabiner 1989",
        "Rabiner LR (1989). A tutorial on hidden Markov models and selected applications in "
        "speech recognition. Proceedings of the IEEE 77:257–286.",
    )
    RANDOM_EFFECTS_POOLING = (
        "DerSimonian and Laird 1986",
        "DerSimonian R, Laird N (1986). Meta-analysis in clinical trials. Controlled Clinical "
        "Trials 7:177–188.",
    )
    NOOB = (
        "Triche et al. 2013",
        "Triche TJ et al. (2013). Low-level processing of Illumina Infinium DNA methylation "
        "BeadArrays. Nucleic Acids Research 41:e90.",
    )
    POOBAH = (
        "Zhou et al. 2018",
        "Zhou W, Triche TJ, Laird PW, Shen H (2018). SeSAMe: reducing artifactual detection of "
        "DNA methylation by Infinium BeadChips in genomic deletions. Nucleic Acids Research "
        "46:e123.",
    )
    PROBE_ANNOTATION = (
        "Zhou et al. 2017",
        "Zhou W, Laird PW, Shen H (2017). Comprehensive characterization, annotation and "
        "innovative use of Infinium DNA methylation BeadChip probes. Nucleic Acids Research "
        "45:e22.",
    )


class MethodsParagraph:
    """Collects the sentences of a methods paragraph, and the publications that they cite."""

    def __init__(self) -> None:
        self._sentences: list[str] = []
        self._references: set[str] = set()

    def add_text(self, text: str) -> None:
        self._sentences.append(text)

    def cite_publication(self, publication: Publication) -> str:
        """Add `publication` to the references, and return its in-text citation."""
        citation, reference = publication.value
        self._references.add(reference)
        return f"({citation})"

    def describe_hits(self, fdr: float) -> None:
        citation = self.cite_publication(Publication.FALSE_DISCOVERY_RATE)
        self.add_text(f"Hits were selected at a false discovery rate of {fdr:g} {citation}.")

    def describe_calls(self, fdr: float, shares_patterns: bool = False) -> None:
        """Describe the calls. `shares_patterns` says whether neighbouring sites informed them."""
        self.add_text(
            "At each hit, the probability of an effect in each cell type, and its posterior mean "
            f"{self.cite_publication(Publication.TWEEDIE_FORMULA)}, came from a mixture of "
            "cell-type patterns, with and without errors in the fractions. "
            "The patterns' proportions had a Dirichlet process prior "
            f"{self.cite_publication(Publication.DIRICHLET_PROCESS)}, and were estimated from the "
            "hits by Gibbs sampling."
        )
        if shares_patterns:
            citation = self.cite_publication(Publication.HIDDEN_MARKOV_MODEL)
            self.add_text(
                f"Neighbouring sites shared patterns through a hidden Markov model {citation}."
            )
        self.add_text(
            "Cell types were called in order of their probability, down to 0.85, while the "
            f"expected proportion of false calls stayed within {fdr:g} "
            f"{self.cite_publication(Publication.POSTERIOR_FDR)}."
        )

    def build_section(self) -> ReportSection:
        return ReportSection("Methods", " ".join(self._sentences), items=sorted(self._references))
