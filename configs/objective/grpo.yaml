name: grpo
rewards: [fp8train.rewards.exact_answer]  # importable functions, called as TRL calls them
reward_weights: []  # one for each; by default 1
reward_timeout: 300  # seconds for one call
group: 8  # samples of each prompt; batch_size counts samples
max_tokens: null  # of an answer; null is 256
temperature: 1.0
beta: 0.0  # the weight of the KL from the first weights, or under LoRA from the base
weight_cap: 2.0  # on the weight by which a token is corrected for the sampler's mismatch
slots: null  # samples that are decoded at a time; null: up to 64 a shard, as the memory allows
