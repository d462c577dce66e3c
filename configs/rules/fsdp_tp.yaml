# FSDP on "data"; tensor parallelism on "model", with the residual stream split by sequence.
batch: [data]
sequence: [model]
embed: []
hidden: [data]
heads: [model]
mlp: [model]
vocab: [model]
