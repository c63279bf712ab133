"""How much `auto`'s gain on a few images of a new site depends on their order.

    python benchmarks/orders.py FOLDER --streams office_amazon,solar_mono

FOLDER is as for gauntlet.py. The same 100 images of each domain come in ten orders, each time to a new stream.
"""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path

from gauntlet import accuracies, adapter_for, answers
from gauntlet_streams import STREAMS, Part, Stream

import driftwise

NATURAL = "camvid,pacs,office_amazon,office_webcam,pacs_cartoon,solar_mono,solar_poly"
IMAGES, ORDERS = 100, 10


def gains(stream: Stream, batch_size: int) -> Iterator[tuple[str, list[float]]]:
    """For each domain, the gain in points in each order."""
    with adapter_for(stream, "auto", 0) as adapter:
        for part in stream.parts:
            images = part.images.shuffled(0, IMAGES)
            orders = [stream._replace(parts=[Part(part.name, images.shuffled(seed))]) for seed in range(ORDERS)]
            frozen, found = accuracies(orders[0], answers(orders[0], stream.model, 20))["all"], []
            for order in orders:
                adapter.reset()
                found.append(accuracies(order, answers(order, adapter, batch_size))["all"] - frozen)
            yield part.name, found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--streams", default=NATURAL)
    parser.add_argument("--batch-size", type=int, default=10)
    options = parser.parse_args()
    warnings.simplefilter("ignore", driftwise.DriftwiseWarning)
    print(f"{'':36} worst  mean  best")
    for name in options.streams.split(","):
        for domain, found in gains(STREAMS[name](options.folder, 0), options.batch_size):
            print(f"{name:20}{domain:16}{min(found):+6.0f}{sum(found) / ORDERS:+6.1f}{max(found):+6.0f}", flush=True)


if __name__ == "__main__":
    main()
