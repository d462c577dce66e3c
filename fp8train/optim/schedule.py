"""The schedules of the learning rate."""

import optax

from fp8train.config.schema import OptimizerConfig


def schedule_for(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """Return the learning rate's schedule, by the count of steps before. No step's rate is 0.

    >>> config = OptimizerConfig(lr=8.0, schedule="wsd", warmup_steps=2, decay_steps=2, min_lr=0)
    >>> [float(schedule_for(config, 5)(count)) for count in range(5)]
    [4.0, 8.0, 8.0, 8.0, 4.0]
    """
    lr, least, decay = config.lr, config.min_lr or 0, config.decay_steps or 1
    warmup = config.warmup_steps or 0
    after = {
        "constant": optax.constant_schedule(lr),
        "cosine": optax.cosine_decay_schedule(lr, decay, least / lr),
        "wsd": optax.linear_schedule(lr, least, decay, max(steps - decay - warmup, 0)),
    }[config.schedule]
    rising = optax.linear_schedule(lr / warmup, lr, warmup - 1) if warmup > 1 else None
    return optax.join_schedules([rising or optax.constant_schedule(lr), after], [warmup])
