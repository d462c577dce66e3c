"""How many reductions each recipe spends on its scales, read from compiles for an H100.

Two depths are compiled, and the difference gives one layer's. It needs the cuda extra.
"""

import os

from fp8train.runs.settings import load_config


def main() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    from fp8train.tools.verify.report import verify

    for recipe in ("fp8", "scalify"):
        settings = ["model=llama_8b", "mesh=4x2", "model.remat=none", f"precision={recipe}"]
        settings.append("kernels=xla")  # A Pallas kernel measures as it casts.
        half, whole = (
            verify(load_config([*settings, f"model.layers={n}"])).report for n in (16, 32)
        )
        each = (whole["scale_reductions"] - half["scale_reductions"]) / 16
        print(
            f"{recipe:<8} {each:g} a layer, and {whole['scale_reductions'] - 32 * each:g} a step "
            f"besides; {len(whole['failures'])} projection matmuls not in FP8",
            flush=True,
        )


if __name__ == "__main__":
    main()
