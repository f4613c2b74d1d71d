"""Prints the tables of docs/performance.md. Run nothing else meanwhile."""

import argparse
from importlib import import_module
from pathlib import Path

# Each is imported when its turn comes, so that one part needs only its own contenders.
PARTS = (
    "inference",
    "real_networks",
    "fast_products",
    "generating",
    "scaling",
    "startup",
    "browser",
    "shapes",
    "training",
    "fine_tuning",
    "explaining",
    "tables",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all but tables, which needs 4 GB of disk"
    )
    parser.add_argument("--chart", type=Path, help="also draw the inference table into this picture")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    for name in options.parts or [name for name in PARTS if name != "tables"]:
        print(f"\n## {name}\n", flush=True)
        rows = import_module(f"benchmarks.{name}").main()
        if name == "inference" and options.chart:
            import_module("benchmarks.chart").draw(rows, options.chart)


if __name__ == "__main__":
    main()
