"""The folder into which `predict` writes a segmenter's masks."""

import re
from pathlib import Path

from torch import Tensor

from driftwise.core.files import atomic_write
from driftwise.data.masks import encode_mask
from driftwise.errors import DriftwiseError


class MaskFolder:
    """For labels.csv it is labels-masks/, where the mask of day/1.jpg is day/1.jpg.png."""

    def __init__(self, out: Path, images: Path | None, may_exist: bool) -> None:
        self.path = out.with_name(f"{out.stem}-masks")
        place, read = self.path.resolve(), images and images.resolve()
        if read and (place.is_relative_to(read) or read.is_relative_to(place)):
            raise DriftwiseError(
                f"The masks would go to {self.path}, among the images of {images}. Choose an --out elsewhere."
            )
        if not may_exist and self.path.exists() and (self.path.is_file() or any(self.path.iterdir())):
            raise DriftwiseError(
                f"{self.path} exists, and the masks would go there. Choose another --out, or pass --overwrite."
            )

    def write(self, item: str, mask: Tensor) -> str:
        """Returns the file's path, relative to the file of labels."""
        # A manifest's paths may lead anywhere, and their masks must stay in here.
        parts = [
            re.sub(r"[%:]|^\.(?=\.?$)", lambda found: f"%{ord(found[0]):X}", part) for part in re.split(r"[/\\]", item)
        ]
        name = "/".join(part or "%2F" for part in parts) + ".png"
        with atomic_write(self.path / name) as temporary:
            temporary.write_bytes(encode_mask(mask.numpy()))
        return f"{self.path.name}/{name}"
