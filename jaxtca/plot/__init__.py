"""Plots of results. Each function draws on `ax`, or on a new figure, and returns the axes."""

from jaxtca.plot.cell_type_calls import calls, patterns
from jaxtca.plot.genome import manhattan, qq, volcano
from jaxtca.plot.meqtl import genotype
from jaxtca.plot.meta import forest
from jaxtca.plot.regions import region
from jaxtca.plot.samples import fractions, raw, site
from jaxtca.plot.screening import densities, kernel_choice, kernels, probabilities

__all__ = [
    "calls",
    "densities",
    "forest",
    "fractions",
    "genotype",
    "kernel_choice",
    "kernels",
    "manhattan",
    "patterns",
    "probabilities",
    "qq",
    "raw",
    "region",
    "site",
    "volcano",
]
