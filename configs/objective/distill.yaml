name: distill
teacher: null  # a run, a model folder or a Hub name; null: the run's first weights
teacher_weights: wide  # fp8 holds its projections in one byte each
