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
remat: none  # none, dots or full
z_loss: 0.0  # the weight of the logits' z-loss, such as 1e-4

pretrained: null  # a Hub name or a folder: it brings its own size, weights and tokenizer
revision: null  # of that model on the Hub: a branch, a tag or a commit
mixers: []  # each layer's way to mix tokens, repeated over the layers; []: attention
qkv_bias: false
out_bias: false
mlp_bias: false
qk_norm: false
sliding_window: null  # the tokens that one attends to, itself included
full_attention_layers: []  # those that ignore the window, counted from 0
rope_scaling: null  # such as {kind: yarn, factor: 4, original_context: 8192}; or llama3, linear
local_rope_theta: null  # of the layers that have the window; null: as the others
activation: silu  # of the MLP's gate; or gelu_tanh
post_norms: false  # also normalizes the results of attention and of the MLP
norm_offset: false  # a norm's gain is 1 + its weight
scale_embedding: false  # by the square root of the width
query_scalar: null  # attention's scores are divided by its square root; null: head_dim
context: null  # the longest text that it reads when it generates; null: seq_len
family: null  # what it is exported as; null: the first family that fits

experts: null  # in each layer, in place of its one MLP
experts_per_token: null
expert_width: null  # null: mlp_width
shared_width: null  # of an MLP beside the experts, which every token passes
raw_gates: false  # true does not make the chosen experts' weights sum to 1
balance_loss: null  # the weight of the load-balancing loss; null: 0.01, or 0 with router_bias
balance_pooled: false  # true pools the layers in that loss, as transformers does
router_bias: false  # true balances the loads by a bias on each expert's logit
bias_rate: null  # how far a step moves that bias; null: 0.01
expert_capacity: null  # such as 1.25, times an even share of a row; null drops no token
