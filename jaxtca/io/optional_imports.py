"""Import the libraries of formats that an installation may lack."""

from importlib import import_module
from types import ModuleType

from jaxtca.errors import InputError

_REMEDIES = {
    "h5py": "It has no wheel for Python 3.15. Use Python 3.14, or save the betas as Parquet",
    "anndata": "It needs h5py, which has no wheel for Python 3.15. Use Python 3.14, or save the "
    "betas as Parquet",
    "cyvcf2": "Install jaxtca's `genotypes` extra on Python 3.12 to 3.14, since cyvcf2 has no "
    "wheel for 3.15, or convert the file to PLINK's .bed",
    "bed_reader": "Install jaxtca's `genotypes` extra",
}


def import_optional(module_name: str) -> ModuleType:
    """Import a format's library, or raise `InputError` that says how to install it."""
    library = module_name.partition(".")[0]
    try:
        return import_module(module_name)
    except ImportError as error:
        raise InputError(
            f"Reading this format requires {library}, which is not installed. {_REMEDIES[library]}."
        ) from error
