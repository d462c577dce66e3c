"""What `plan` assumes of our kernels, whose machine code only a compile shows."""

from fp8train.costs.graph import Node
from fp8train.costs.rates import BEST_OWN_RATE, OWN_RATE
from fp8train.kernels import gemm_jobs
from fp8train.kernels.kernel import Pace

INSTRUCTIONS = {
    "cast": 12,
    "cast_both_ways": 11,
    "cast_in_blocks": 20,
    "recast_in_blocks": 18,
    "norm_cast": 21,
    "norm_cast_amax": 11,
    "norm_cast_both_ways": 16,
    "norm_cast_in_blocks": 26,
    "swiglu_cast": 31,
    "swiglu_cast_amax": 20,
    "swiglu_cast_both_ways": 29,
    "swiglu_cast_in_blocks": 35,
    "swiglu_gradient": 26,
    "swiglu_gradient_cast_amax": 15,
    "swiglu_gradient_cast_both_ways": 24,
    "swiglu_gradient_cast_in_blocks": 34,
    "rope_gradient_cast_both_ways": 17,
    "rope_gradient_cast_in_blocks": 28,
    # These run only on a B200.
    "cast_to_mxfp8": 11,
    "recast_to_mxfp8": 15,
    "norm_cast_to_mxfp8": 16,
    "swiglu_cast_to_mxfp8": 28,
    "swiglu_gradient_cast_to_mxfp8": 22,
    "rope_gradient_cast_to_mxfp8": 17,
    "cast_survey_rotated": 8,
    "norm_cast_survey_rotated": 12,
    "swiglu_cast_survey": 19,
    "swiglu_cast_survey_rotated": 23,
    "swiglu_gradient_cast_survey_rotated": 17,
    "rope_gradient_cast_survey_rotated": 13,
    "cast_to_nvfp4_and_mxfp8": 15,
    "cast_to_nvfp4_rotated": 14,
    "cast_to_nvfp4_rotated_at_random": 22,
}
"""Instructions for each element, as `verify` reads them for an H100. The rest are memory-bound."""


def instructions(node: Node) -> float:
    """Return the instructions that a kernel of ours executes at its traced size, or else 0."""
    pace = node.name == "pallas_call" and Pace.of(node.stack)
    return pace.elements * INSTRUCTIONS.get(node.params["name"], 0) if pace else 0


def rate(node: Node) -> float:
    """Return the share of the library's rate at which a node multiplies."""
    if node.params.get("ours") == "triton":  # No warps of its own fetch its tiles.
        return OWN_RATE
    return BEST_OWN_RATE if is_own_gemm(node) or node.params.get("ours") else 1


def is_own_gemm(node: Node) -> bool:
    return node.name == "pallas_call" and node.params["name"] in gemm_jobs.NAMES
