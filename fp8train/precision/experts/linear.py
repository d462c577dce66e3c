"""A projection that every expert of a layer has, with scales for each."""

from fp8train.precision.experts.exchange import Projection
from fp8train.precision.experts.grouped import GroupedMatmul
from fp8train.precision.linear import Linear


class ExpertLinear(Linear):
    """A `Linear` that is made under `vmap`, so that its arrays have a leading axis of experts."""

    def matmul(self) -> GroupedMatmul:
        return GroupedMatmul(self.recipe, self.backend, 1, self.axes, frozen=not self.weight.trains)

    def projection(self) -> Projection:
        """Return its arrays as `expert_mlp` takes them."""
        return Projection(self.held(None))
