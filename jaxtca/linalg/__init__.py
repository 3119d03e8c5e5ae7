"""Linear algebra that all analyses share.

- `batched`: one small matrix per site, on the device. It is the only module that imports JAX.
- `dense`: bases, projections and eigenpairs on the host.
- `packed`: symmetric matrices stored as their upper triangle.
"""

from typing import Any

# An array in a pytree that the engine transfers: NumPy's on the host, JAX's on the device.
type Leaf = Any
