"""Cell-type-specific and distributional analysis of DNA methylation, in JAX."""

from importlib import import_module
from typing import Any

from jaxtca.errors import InputError

__version__ = "0.1.0"

# Each name is imported on first use, so that `jaxtca --help` does not import JAX.
_DEFINING_MODULES = {
    "fit": "tca.fit",
    "Model": "tca.model",
    "load": "tca.model",
    "tensor": "tca.tensor",
    "associate": "association.associate",
    "regress": "regression.regress",
    "refactor": "fractions.refactor",
    "estimate_fractions": "fractions.estimate",
    "fit_kernels": "screening.fit_kernels",
    "Kernels": "screening.kernels",
    "screen": "screening.screen",
    "simulate": "simulation",
    "preprocess_idats": "preprocess",
    "PreprocessedArrays": "preprocessing.result",
    "simulate_idats": "preprocessing.simulation",
    "ewas": "study.ewas",
    "Study": "study.result",
    "Studies": "study.result",
    "load_study": "study.loading",
    "meqtl": "qtl.meqtl",
    "meta": "meta_analysis.meta",
    "write_summary": "study.summary",
    "regions": "region_search.regions",
    "write_bed": "region_search.output_files",
    "open_matrix": "io.matrix_reader",
    "resumable": "engine.checkpoints",
}
_SUBMODULES = ("datasets", "plot", "report")

__all__ = ["InputError", *_DEFINING_MODULES, *_SUBMODULES]


def __getattr__(name: str) -> Any:
    if name in _DEFINING_MODULES:
        return getattr(import_module(f"jaxtca.{_DEFINING_MODULES[name]}"), name)
    if name in _SUBMODULES:
        return import_module(f"jaxtca.{name}")
    raise AttributeError(f"module 'jaxtca' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
