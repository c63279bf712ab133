import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

# ONNX Runtime would otherwise send usage data to its makers.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Sets the imported libraries' objects aside. Searching them for garbage takes longer than most tests do."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real images, which is not part of the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        stop = pytest.fail if os.environ.get("DRIFTWISE_REQUIRE_DATA") else pytest.skip
        stop("the real images are not in ../shared/data")
    return folder
