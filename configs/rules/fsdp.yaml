# The batch and the weights are split over every device.
batch: [data, model]
sequence: []
embed: []
hidden: [data, model]
heads: []
mlp: []
vocab: []
