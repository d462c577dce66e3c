"""The names that `fp8train` exports. An import here adds one."""

from fp8train.api.model import Model, load
from fp8train.api.tools import compare, plan, verify
from fp8train.api.training import Run, train
from fp8train.config.objectives import ObjectiveConfig
from fp8train.config.schema import OptimizerConfig
from fp8train.costs.api import (
    on_chip,
    register_roofline_rule,
    roofline,
    roofline_and_grad,
)
from fp8train.costs.cost import Cost
from fp8train.errors import Diverged, Failure, UsageError
from fp8train.kernels.rms_norm import rms_norm
from fp8train.models.family import Family, register_family
from fp8train.models.mixer import LayerBuilder, Mixer, register_mixer
from fp8train.models.packed import Places
from fp8train.optim.registry import register_optimizer
from fp8train.optim.roles import decay_mask
from fp8train.precision.linear import Linear
from fp8train.precision.recipe import Recipe, Role, register_recipe
from fp8train.precision.recipes.block import BlockScaling
from fp8train.precision.recipes.current import CurrentScaling
from fp8train.precision.recipes.delayed import DelayedScaling
from fp8train.precision.recipes.mx import MXFP8
from fp8train.precision.recipes.wide import Wide
from fp8train.precision.scales import update_scales, value_and_grad
from fp8train.scaled.array import ScaledArray, as_array, as_scaled
from fp8train.scaled.ops import (
    cast_tree,
    data_and_scale,
    print_stats,
    rescale_backward,
    rescale_forward,
    round_backward,
    round_forward,
)
from fp8train.scaled.transform import register_scalify_rule, scalify
from fp8train.tracking.tracker import Record, RunInfo, Tracker, register_tracker
from fp8train.training.objective import Objective
from fp8train.training.objectives import register_objective
