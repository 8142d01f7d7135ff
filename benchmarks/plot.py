"""Draw a table of speed-ups. With --report, first fill the table from `bench --json`.

python -m benchmarks.plot benchmarks/results/decode.csv docs/speed.png
"""

import argparse
import csv
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from scripts import revisions

BATCHES = [str(2**n) for n in range(10)]
# name -> (key heads, value heads, state dtype)
MODELS = {
    "Qwen3.5-0.8B": (16, 16, "fp32"),
    "Qwen3.5-4B": (16, 32, "fp32"),
    "Qwen3-Next": (16, 32, "bf16"),
}
# name -> (title, bench's table, our column, the columns whose fastest is the yardstick)
COMPARISONS = {
    "packed": ("Packed decode, against vLLM's", "packed", "ours", ("stock", "other")),
    "step": ("Conv, recurrence and norm, against vLLM's three", "step", "ours", ("stock",)),
    "replay": ("Replay, against vLLM's replay", "replay", "ours", ("stock",)),
    "half reads": ("Replay with half reads, against vLLM's packed", "replay", "half", ("packed",)),
}


def speed_ups(report: dict[str, Any]) -> list[dict[str, str]]:
    rows = []
    for comparison, (_, kernel, ours, theirs) in COMPARISONS.items():
        for model, shape in MODELS.items():
            ratios = {
                str(cell["batch"]): f"{min(us[n] for n in theirs if n in us) / us[ours]:.2f}"
                for cell in report["cells"]
                if (cell["kernel"], cell["H"], cell["HV"], cell["state"]) == (kernel, *shape)
                and {ours, "stock"} <= (us := cell["us"]).keys()
            }
            if ratios:
                rows.append({"comparison": comparison, "model": model, **ratios})
    return rows


def draw(rows: list[dict[str, str]]) -> Figure:
    figure = Figure(figsize=(10, 6.4), layout="constrained")
    figure.supxlabel("batch size")
    figure.supylabel("times as fast")
    panels = figure.subplots(2, 2, sharex=True, sharey=True).flat
    for panel, (comparison, (title, *_)) in zip(panels, COMPARISONS.items(), strict=True):
        panel.set_title(title, fontsize="medium")
        panel.set_xticks(range(len(BATCHES)), BATCHES)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.grid(alpha=0.3)
        for row in (row for row in rows if row["comparison"] == comparison):
            points = {x: float(row[batch]) for x, batch in enumerate(BATCHES) if row[batch]}
            colour = f"C{list(MODELS).index(row['model'])}"
            panel.plot(list(points), list(points.values()), "o-", color=colour, label=row["model"])
            panel.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path, help="a CSV file")
    parser.add_argument("image", type=Path)
    parser.add_argument("--report", type=Path, help="the output of `bench --json`")
    arguments = parser.parse_args()
    if arguments.report:
        report = json.loads(arguments.report.read_bytes())
        if not (rows := speed_ups(report)):
            parser.error("the report has no Qwen shape timed beside vLLM: run a plain `bench`")
        device = report["machine"]["device"]
        origin = {"commit": revisions.head(), "device": device, "stock": report["stock"]}
        with arguments.table.open("w", newline="") as file:
            columns = [*origin, "comparison", "model", *BATCHES]
            writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
            writer.writeheader()
            writer.writerows(origin | row for row in rows)
    lines = arguments.table.read_text("utf-8-sig").splitlines()
    draw(list(csv.DictReader(lines))).savefig(arguments.image, dpi=90)


if __name__ == "__main__":
    main()
