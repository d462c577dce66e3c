"""Names the places in a model where work is done, and finds them in JAX's named scopes.

A *site* is a `Linear`'s path within a layer, such as "mlp.down", or a name for other work. A
*region* is the module that a site lies in, such as "mlp".
"""

import re
from collections.abc import Collection

from fp8train.models.stored import STACK
from fp8train.numerics import hadamard
from fp8train.precision.experts.rounds import RECOMPUTED
from fp8train.precision.matmul import ADAPTERS, FORWARD, PASSES, Matmul
from fp8train.training.objectives.distill import TEACHER
from fp8train.training.step import Program

_OF_ATTENTION = ("scores", "values", "flash")
_WITHIN_REGIONS = (
    *(f"{x}.{part}" for x in ("attention", "global_attention", "latent") for part in _OF_ATTENTION),
    *("deltanet.gates", "deltanet.state", "mlp.router", "mlp.experts"),
)
_OUTSIDE_LAYERS = ("head", "embedding", "accumulation", "optimizer", "weight_casts")


def sites_of(program: Program) -> dict[str, list[Matmul]]:
    """Return how each `Linear`'s site multiplies, in each layer that has it."""
    sites = program.skeleton.sites.items()
    return {path.removeprefix(STACK): list(site.matmuls) for path, site in sites}


def regions_of(sites: Collection[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(site.partition(".")[0] for site in sites))


def place(scope: str, sites: Collection[str]) -> tuple[str, str]:
    """Return a kernel's site and pass.

    >>> place("jit(step)/transpose(jvp())/mlp/down/input_grad/dot", ["mlp.down"])
    ('mlp.down', 'input_grad')
    """
    path = ".".join(re.findall(r"\w+", scope))
    known = (TEACHER, ADAPTERS, hadamard.SCOPE, *sites, *_WITHIN_REGIONS, *regions_of(sites))
    # Loops and remat may stand between the parts of a site's name.
    patterns = {x: r"\." + x.replace(".", r"\.(\w+\.)*") + r"\." for x in known + _OUTSIDE_LAYERS}
    site = next((site for site in patterns if re.search(patterns[site], path)), "other")
    if phase := next((phase for phase in PASSES[1:] if f".{phase}." in path), None):
        return site, phase
    if RECOMPUTED in path:
        return site, "recompute"
    return site, "backward" if ".transpose.jvp" in path else FORWARD
