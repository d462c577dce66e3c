# As fsdp_tp, but the residual stream is split by feature.
batch: [data]
sequence: []
embed: [model]
hidden: [data]
heads: [model]
mlp: [model]
vocab: [model]
