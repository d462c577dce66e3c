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
