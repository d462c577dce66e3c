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

pretrained: null  # a Hub name or a folder: it brings its own size, weights and tokenizer
qkv_bias: false
out_bias: false
mlp_bias: false
qk_norm: false
sliding_window: null  # the tokens that one attends to, itself included
full_attention_layers: []  # those that ignore the window, counted from 0
rope_scaling: null  # Llama 3's: factor, low_freq_factor, high_freq_factor and original_context
context: null  # the longest text that it reads when it generates; null: seq_len
family: null  # what it is exported as; null: the first of llama, mistral, qwen2, qwen3 that fits
