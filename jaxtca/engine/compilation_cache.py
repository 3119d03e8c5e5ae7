"""Control of JAX's persistent compilation cache after JAX has been imported."""

import jax
from jax.experimental.compilation_cache import compilation_cache


def disable_compilation_cache() -> None:
    """Stop this process from reading and writing the cache. Its files are not modified."""
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()  # JAX memoises whether the cache is enabled
