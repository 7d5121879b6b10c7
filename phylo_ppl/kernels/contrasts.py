"""Independent contrasts run backwards: from standard normals to Brownian motion at the tips."""

import jax
import jax.numpy as jnp
from jax import Array

from phylo_ppl.kernels import gaussian
from phylo_ppl.kernels.inheritance import path_sums


@jax.jit
def tips_from_contrasts(
    parent: Array, previous_sibling: Array, lengths: Array, contrasts: Array
) -> Array:
    """Return the tips, from one standardized contrast a tip; the root is 0 and the rate 1."""
    root = len(parent) - 1
    # Tips that no branch parts would have a contrast of 0 / 0.
    lengths = jnp.maximum(lengths, jnp.finfo(lengths.dtype).eps ** 2)
    steps = gaussian.Steps(jnp.zeros((1, 2)), lengths[:, None, None])
    up = gaussian.upward(parent, steps, gaussian.measured(jnp.zeros((len(contrasts), 1))))
    own, siblings = (up.inside[:, 0, 0] + lengths)[:-1], up.siblings[:-1, 0, 0]
    has_contrast = ((previous_sibling >= 0) | (parent == root))[:-1]
    scaled = has_contrast * contrasts[jnp.cumsum(has_contrast) - 1] / jnp.sqrt(own + siblings)

    # A contrast pushes a node one way and all its earlier siblings the other. In a binary tree
    # of twice the size, node 2i is node i, and node 2i + 1 stands for its earlier siblings.
    nodes = jnp.arange(root + 1)
    above = (2 * parent).astype(int)
    above = above.at[jnp.where(previous_sibling < 0, root, previous_sibling)].set(2 * nodes + 1)
    pushes = jnp.stack([own * scaled, -siblings * scaled], -1).ravel()
    sums = path_sums(jnp.append(jnp.repeat(above[:-1], 2), -1), jnp.append(pushes, 0.0))
    return sums[: 2 * len(contrasts) : 2]
