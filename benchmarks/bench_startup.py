"""How long the commands that read no program take to answer, against a Python that does nothing."""

import sys

from benchmarks import measure

REPEAT = 10


def main():
    lines = {"python -c pass": (sys.executable, "-c", "pass")}
    for words in ("--version", "--help", "run --help", "passes", "passes complex"):
        lines[f"lower-model {words}"] = (*measure.LOWER_MODEL, *words.split())
    rows = [(f"`{name}`", *measure.process(*line, repeat=REPEAT)) for name, line in lines.items()]
    measure.print_table(["command", "seconds", "CPU seconds", "peak MB"], rows)


if __name__ == "__main__":
    main()
