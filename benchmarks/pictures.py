"""The first token of two questions about one picture, by the tower's type: python benchmarks/pictures.py FOLDER

FOLDER is what models.py made. The picture is that of `race.py picture`: 8 tiles and an overview.
"""

import sys
import time
from pathlib import Path

import numpy as np
from engines import CACHE_DIR, QUESTION

import relume


def main(folder: Path) -> None:
    pixels = np.random.default_rng(0).integers(0, 256, (200, 640, 3), dtype=np.uint8)
    model, tower = folder / "smolvlm-Q8_0.gguf", folder / "mmproj-smolvlm-f16.gguf"
    for quantize in (None, "q8_0"):
        seconds = []
        with relume.VLMPipeline(model, mmproj=tower, quantize=quantize, cache_dir=CACHE_DIR) as pipeline:
            for question in (QUESTION, "Which colours does it have?"):
                began = time.perf_counter()
                pipeline.generate(question, images=[pixels], max_new_tokens=1)
                seconds.append(time.perf_counter() - began)
        first, second = seconds
        print(f"{quantize or 'F16'} tower: {first:.2f} s, then {second:.3f} s, {first / second:.0f}x sooner")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
