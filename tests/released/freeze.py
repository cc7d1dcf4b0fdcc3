"""Makes the archive of what a release stores, which tests/test_released.py opens.

Usage, with that release first on PYTHONPATH: python freeze.py COMMIT
An archive is never made again: it stands for files that users already have.
"""

import os
import signal
import sys
import tarfile
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tiny import prose, save_tiny

import gqa_convert

FIT = "model: source\nkv_heads: 2\ncalibration_tokens: 2048\n"
POOL = "model: source\nkv_heads: 2\nmethod: mean\n"
TEXT = "data: prose.txt\n"
# Each job's recipe, and the progress task during which it is interrupted.
JOBS = {
    "mean": (POOL, None),
    "fit": (FIT + TEXT, None),
    "default-fit": ("model: source\nkv_heads: 2\neffort: quick\n", None),
    "mid-fit": (FIT + TEXT, "Fitting"),
    "mid-sampled-fit": (FIT, "Fitting"),
    "mid-uptraining": (FIT + TEXT + "uptrain_tokens: 4096\n", "Uptraining"),
    "mid-sampled-uptraining": (POOL + "uptrain_tokens: 4096\n", "Uptraining"),
    "failed-fit": (FIT + TEXT + "max_kl: 0\n", None),
    "failed-mean": (POOL + TEXT + "max_kl: 0\n", None),
}


class Interrupter(gqa_convert.Listener):
    def __init__(self, stage):
        self.stage = stage

    @contextmanager
    def task(self, name, total, done):
        def advance(amount=1, detail=""):
            nonlocal done
            done += amount
            if name == self.stage and done >= 0.75 * total:
                signal.raise_signal(signal.SIGINT)

        yield advance


archive = Path(__file__).resolve().with_name(f"{sys.argv[1]}.tar.xz")
with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
    os.environ["GQA_CONVERT_CACHE"] = cache
    os.chdir(folder)
    save_tiny(Path("source"), "llama", hidden_size=16, intermediate_size=16)
    for file in Path("source").iterdir():
        os.utime(file, (10**9, 10**9))  # `mean` knows its source by these times
    Path("prose.txt").write_text(prose(6000))
    for name, (recipe, stage) in JOBS.items():
        Path(f"{name}.yaml").write_text(f"out: {name}\n{recipe}")
        with (
            suppress(KeyboardInterrupt, gqa_convert.GateError),
            gqa_convert.listening(Interrupter(stage)),
        ):
            gqa_convert.run(f"{name}.yaml")
    for out, stage in (("uptrain", None), ("mid-uptrain", "Uptraining")):
        with suppress(KeyboardInterrupt), gqa_convert.listening(Interrupter(stage)):
            gqa_convert.uptrain("fit", out, tokens=4096, data="prose.txt")
    with tarfile.open(archive, "x:xz") as file:
        for path in sorted(Path().iterdir()):
            file.add(path)
