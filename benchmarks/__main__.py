"""Prints the tables of docs/performance.md. Run nothing else meanwhile."""

import argparse
from pathlib import Path

from benchmarks import browser, chart, explaining, inference, real_networks, scaling, shapes, startup, tables, training

PARTS = {
    module.__name__.rpartition(".")[2]: module
    for module in (inference, real_networks, scaling, startup, browser, shapes, training, explaining, tables)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all but tables, which needs 4 GB of disk"
    )
    parser.add_argument("--chart", type=Path, help="also draw the inference table into this picture")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    for name in options.parts or [name for name in PARTS if name != "tables"]:
        print(f"\n## {name}\n", flush=True)
        rows = PARTS[name].main()
        if name == "inference" and options.chart:
            chart.draw(rows, options.chart)


if __name__ == "__main__":
    main()
