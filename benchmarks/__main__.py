"""python -m benchmarks [NAME...]: run all benchmarks, or those named."""

import compileall
import subprocess
import sys
from pathlib import Path

NAMES = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"no benchmark {', '.join(sorted(unknown))}; there are {', '.join(NAMES)}")
for package in ("lowering", "cli"):  # as pip does, and an editable install may not
    compileall.compile_dir(Path(__file__).parent.parent / package, quiet=1)
for name in sys.argv[1:] or NAMES:
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.bench_{name}"], check=True)
