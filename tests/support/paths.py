from pathlib import Path

ROOT = Path(__file__).parents[2]
NO_TUNING = str(ROOT / "tests/support/no_tuning.json")
