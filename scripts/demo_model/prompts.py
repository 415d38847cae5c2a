"""python -m scripts.demo_model.prompts WORK: writes the demo's training questions to WORK/prompts.jsonl."""

import argparse
import json
from pathlib import Path

from . import corpus


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    work = parser.parse_args().work
    exchanges = corpus.exchanges(corpus.unpack_packages(work / "packages"))
    lines = (json.dumps({"prompt": exchange.question}) + "\n" for exchange in exchanges if not exchange.held_out)
    (work / "prompts.jsonl").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
