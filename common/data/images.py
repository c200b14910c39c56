"""Images in rows and prompts. A row holds a reference: an absolute path or a `data:` URI."""

import base64
import binascii
import hashlib
import io
import warnings
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from ..rows.row import Row
from ..samples import Picture
from ..system.errors import UserError, first_line

MAX_PIXELS = 50_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, binascii.Error, Image.DecompressionBombError)


def picture(reference: str) -> Picture:
    return Picture(hashlib.sha256(reference.encode()).hexdigest(), lambda: _load(reference))


def data_uri(image: Image.Image, kind: str = "PNG") -> str:
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _open(reference: str) -> Image.Image:
    """Open an image without decoding its pixels."""
    inline = reference.startswith("data:")
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        file = io.BytesIO(base64.b64decode(reference.partition(",")[2])) if inline else reference
        image = Image.open(file, formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise ValueError(f"{image.width}×{image.height} is over the limit of {MAX_PIXELS:,} pixels")
    return image


def _load(reference: str) -> Image.Image:
    try:
        with _open(reference) as image:
            upright = ImageOps.exif_transpose(image).convert("RGBA")
    except _UNREADABLE as error:
        raise UserError(f"Cannot read the image {reference[:200]} ({first_line(error)}). Replace it.") from error
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


def _decode(reference: str) -> None:
    """Decode the whole image, since a truncated file still has a valid header."""
    with _open(reference) as image:
        image.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
        image.load()


@lru_cache(maxsize=2**16)
def _decode_file(path: str, modified: int, limit: int) -> None:
    _decode(path)


def locate(name: str, folder: Path) -> str:
    """A checked reference to the image that a file in `folder` calls `name`. Raises `ValueError`."""
    if name.startswith(("http://", "https://")):
        raise ValueError(f"the image {name[:200]} is not fetched. Download it, and give its path.")
    if not name.startswith("data:"):
        relative = name.removeprefix("file://").replace("\\", "/")
        places = [folder / inner / relative for inner in ("", "images", "imgs", "image")]
        found = next((place for place in places if place.is_file()), None)
        if found is None:
            raise ValueError(f"the image '{name[:200]}' is not in {folder}. Paths are relative to that folder.")
        name = str(found.resolve())
    try:
        _decode(name) if name.startswith("data:") else _decode_file(name, Path(name).stat().st_mtime_ns, MAX_PIXELS)
    except _UNREADABLE as error:
        raise ValueError(f"cannot use the image {name[:100]} ({first_line(error)}). Replace it.") from error
    return name


def image_references(row: Row, name: str = "images", folder: str | None = None, more: Sequence[Any] = ()) -> list[str]:
    """The row's images and `more`: paths relative to `folder` or else to its file, `data:` URIs, or embedded bytes."""

    def reference(value: Any) -> str:
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path") or value.get("url")
        if isinstance(value, bytes):
            value = f"data:image;base64,{base64.b64encode(value).decode()}"
        try:
            return locate(row.as_text(value, name), Path(folder or (row.path.parent if row.path else ".")))
        except (ValueError, OSError) as error:
            raise row.error(str(error)) from error

    return [reference(value) for value in (*row.items(name), *more)]
