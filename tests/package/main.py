"""Uses an installed package with nothing but its own dependencies, and prints where it lies.

It packs, saves, loads and multiplies, and runs the manual's kernel.
"""

import tempfile
from pathlib import Path

import numpy as np

import kachel

generator = np.random.default_rng(0)
codes, x = generator.integers(0, 16, (24, 200), np.uint8), generator.integers(-4, 5, (3, 200)).astype(np.float16)
with tempfile.TemporaryDirectory() as folder:
    kachel.save(Path(folder, "model.safetensors"), {"w": kachel.pack(codes, "int4", scales=np.ones(24, np.float16))})
    y = kachel.linear(x, kachel.load(folder)["w"], out_dtype="fp32")
np.testing.assert_array_equal(y, x.astype(np.float64) @ (codes - 8.0).T)

source = (Path(__file__).parents[2] / "docs/python-kernels.md").read_text().split('"""')[1].removeprefix("\\\n")
transposed = np.empty_like(x.T)
kachel.kernel(source, "Transpose", kType=x.dtype)(x, transposed, blocks=7)
np.testing.assert_array_equal(transposed, x.T)
print(Path(kachel.__file__).parent)
