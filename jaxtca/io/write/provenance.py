"""The provenance record that accompanies each output."""

from importlib.metadata import version
from typing import Any

import jaxtca
from jaxtca.io.input_files import Provenance

# JSON, to which callers add entries of their own.
JsonRecord = dict[str, Any]


def create_provenance(function: str, **options: object) -> JsonRecord:
    """Record the versions, options and seed of a call, as JSON values."""
    libraries = {name: version(name) for name in ("jax", "numpy", "pandas")}
    fields = {
        "function": function,
        "versions": {"jaxtca": jaxtca.__version__, **libraries},
        "options": {name: _convert_to_json(value) for name, value in options.items()},
    }
    return Provenance(fields)


def _convert_to_json(value: object) -> object:
    """Keep settings, but reduce data to its type name, so that no cohort data is recorded."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, dict):
        return {str(key): _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and len(value) <= 100:
        return [_convert_to_json(item) for item in value]
    if hasattr(value, "item") and getattr(value, "shape", None) == ():
        return value.item()
    return f"<{type(value).__name__}>"
