# Under a million parameters: trains on a laptop in minutes.
layers: 4
width: 128
heads: 4
kv_heads: null  # null: as many as heads
head_dim: null  # null: width // heads
mlp_width: null  # null: 8/3 of width, rounded up to a multiple of 32
vocab_size: null  # null: the tokenizer's
tie_embeddings: false
rope_theta: 10000.0
norm_eps: 1.0e-5
remat: none  # none, dots, attention or full
z_loss: 0.0  # the weight of the logits' z-loss, such as 1e-4

pretrained: null  # a Hub name or a folder: it brings its own size, weights and tokenizer
revision: null  # of that model on the Hub: a branch, a tag or a commit
mixers: []  # attention, deltanet, latent or global_attention, repeated over the layers; []: attention
qkv_bias: false
out_bias: false
mlp_bias: false
qk_norm: false
sliding_window: null  # the tokens that one attends to, itself included
full_attention_layers: []  # those that ignore the window, counted from 0
rope_scaling: null  # such as {kind: yarn, factor: 4, original_context: 8192}; or llama3, linear
local_rope_theta: null  # of the layers that have the window; null: as the others
rope_dims: null  # how many features of each head rotate; null: all, or half in latent attention
no_rope_layers: []
activation: silu  # of the MLP's gate; or gelu_tanh, or clamped_swiglu as in gpt-oss
swiglu_limit: null  # of clamped_swiglu; null: 7
swiglu_alpha: null  # null: 1.702
post_norms: false  # also normalizes the results of attention and of the MLP
post_norms_only: false  # and does not normalize their inputs
layer_scale: false  # a fixed number multiplies each layer's result
layer_embedding_width: null  # each layer adds an embedding of its own, of this width
logit_cap: null  # tanh holds the logits within it
norm_offset: false  # a norm's gain is 1 + its weight
scale_embedding: false  # by the square root of the width
query_scalar: null  # attention's scores are divided by its square root; null: head_dim
context: null  # the longest text that it reads when it generates; null: seq_len
family: null  # what it is exported as; null: the first family that fits

attention_sinks: false  # each head has a learned score that takes weight from all keys
attention_gate: false  # a sigmoid gate on each head's result
qk_norm_whole: false  # qk_norm spans all heads together
value_norm: false
query_growth: null  # queries grow by this times ln(1 + position // query_growth_span)
query_growth_span: null
shared_kv_layers: null  # so many last layers take the keys and values of the last earlier one of their mixer
shared_kv_double_mlp: false  # and have an MLP of twice the width

global_kv_heads: null  # of global_attention, which has no window; null: kv_heads
global_head_dim: null  # null: head_dim
global_keys_as_values: false  # one projection gives both

kv_rank: null  # of latent attention; null: a quarter of width, rounded up to a multiple of 16
q_rank: null  # null: the queries come straight from the layer's input
value_dim: null  # null: head_dim
rope_interleaved: false  # RoPE pairs neighbouring features

deltanet_heads: null  # for keys; null: deltanet_value_heads, or heads
deltanet_value_heads: null  # null: deltanet_heads
deltanet_dim: null  # null: head_dim
deltanet_value_dim: null  # null: deltanet_dim
deltanet_conv: null  # the tokens that its convolution spans; null: 4

experts: null  # in each layer, in place of its one MLP
experts_per_token: null
expert_width: null  # null: mlp_width
shared_width: null  # of an MLP beside the experts, which every token passes
shared_gate: false  # a sigmoid gate on that MLP's result
expert_norms: false  # the router, the experts and that MLP have norms of their own, as in Gemma 4
dense_layers: []  # those that have one MLP, and no experts
dense_width: null  # of that MLP; null: 8/3 of width, rounded up to a multiple of 32
sigmoid_router: false  # each expert's score is a sigmoid, in place of a softmax
expert_groups: null  # a token's experts come from its best groups_per_token of these
groups_per_token: null
gate_scale: null  # multiplies the chosen experts' weights
raw_gates: false  # true does not make the chosen experts' weights sum to 1
balance_loss: null  # the weight of the load-balancing loss; null: 0.01, or 0 with router_bias
balance_pooled: false  # true pools the layers in that loss, as transformers does
router_bias: false  # true balances the loads by a bias on each expert's score
bias_rate: null  # how far a step moves that bias; null: 0.01, or 0.001 with sigmoid_router
expert_capacity: null  # such as 1.25, times an even share of a row; null drops no token
