# The batch is split over every device, and each holds all the weights.
batch: [data, model]
sequence: []
embed: []
hidden: []
heads: []
mlp: []
vocab: []
