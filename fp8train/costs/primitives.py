"""JAX's primitives by kind. Names outlive changes to parameters, and need no private import."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


REMAT = _names("remat2 remat checkpoint")
CALLS = REMAT | _names("""
    jit pjit call closed_call core_call eval_jaxpr xla_metadata_call
    custom_jvp_call custom_vjp_call custom_vmap_call custom_partitioning
""")

ARITHMETIC = _names("""
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    clz complex conj cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor ge gt
    igamma igamma_grad_a igammac integer_pow is_finite le le_to lgamma log log1p log2 logistic lt
    lt_to max min mul ne neg nextafter not one_minus_square or polygamma population_count pow
    reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square sub tan tanh xor zeta
""")
"""Elementwise primitives, which cost one FLOP for each element of the result."""

CASTS = _names("convert_element_type bitcast_convert_type real imag fp8train_round")
RANDOM = _names(
    "random_bits random_seed random_split random_fold_in threefry2x32 rng_bit_generator"
)

RENAMES = _names("""
    name stop_gradient copy device_put pvary pbroadcast pcast layout_constraint stage
    random_wrap random_unwrap random_clone fp8train_rescale fp8train_shift fp8train_data
""")
"""Primitives whose result is their operand, unchanged."""

RESHAPES = _names("reshape squeeze expand_dims")
SLICES = _names("slice dynamic_slice gather split unstack")
"""Primitives that read only as much of their operand as they return."""

COPY = "fp8train_copy"
"""A copy that no jaxpr shows, and that a backend makes. With no operand, it writes zeros."""

MOVES = SLICES | {COPY} | _names("broadcast_in_dim transpose rev pad concatenate stack tile")
SOURCES = _names("iota axis_index empty empty2 create_token after_all fp8train_scale")
REDUCTIONS = _names("""
    reduce reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor
    argmax argmin
""")
CUMULATIVE = _names("cumsum cumprod cummax cummin cumlogsumexp")
SCATTERS = _names("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
UPDATES = SCATTERS | {"dynamic_update_slice"}
"""Primitives that change part of their first operand, in place."""

SCALED_DOT = "scaled_matmul_wrapper"
"""The primitive of `jax.nn.scaled_matmul`.

It takes two arrays of batch x kept x contracted, and then the scales of each.
"""

DOTS = frozenset(["dot_general", SCALED_DOT])

FUSIBLE = ARITHMETIC | CASTS | RANDOM | MOVES | SOURCES | RESHAPES

COLLECTIVES = {
    name: kind
    for kind, names in {
        "all-reduce": "psum psum_invariant unreduced_psum pmax pmin",
        "all-gather": "all_gather all_gather_invariant all_gather_reduced",
        "reduce-scatter": "reduce_scatter unreduced_reduce_scatter",
        "all-to-all": "all_to_all",
        "collective-permute": "ppermute",
    }.items()
    for name in names.split()
}
"""Maps each collective primitive to its kind, as HLO names it."""

KERNELS = _names("pallas_call mpmd_map core_map run_state")

ON_CHIP = "fp8train.on_chip"
"""The `checkpoint_name` that marks a matmul's operand as resident."""
