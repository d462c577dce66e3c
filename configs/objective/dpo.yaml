name: dpo
beta: 0.1  # higher keeps the model nearer to its first weights
