"""What a tool or an environment returns, as the parts of a message: text and images."""

import base64
import hashlib
import io
import zlib
from itertools import groupby
from typing import Any

from PIL import Image, ImageOps

from ..samples import Picture

Parts = tuple[str | Picture, ...]
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def parts_of(result: Any) -> Parts:
    """An image, a list that holds images, and a list of content blocks keep their parts. All else is `str(result)`."""
    items = list(result) if isinstance(result, list | tuple) else [result]
    texts_only = isinstance(result, list) and items and all(_block_type(item) == "text" for item in items)
    if not (texts_only or any(map(_is_image, items))):
        return (str(result),)
    parts: list[str | Picture] = []
    for is_image, run in groupby(items, _is_image):
        alike = list(run)
        parts += map(_picture, alike) if is_image else ["".join(map(_text, alike))]
    return tuple(parts)


def has_images(parts: Parts) -> bool:
    return any(isinstance(part, Picture) for part in parts)


def _block_type(item: Any) -> Any:
    return item.get("type") if isinstance(item, dict) else None


def _is_image(item: Any) -> bool:
    return isinstance(item, Image.Image) or _block_type(item) in ("image", "image_url")


def _text(item: Any) -> str:
    return str(item.get("text", "") if _block_type(item) == "text" else item)


def _opened(item: Any) -> Image.Image:
    """The image of a block in TRL's, MCP's or OpenAI's layout. No path is read and no address is fetched."""
    while isinstance(item, dict):
        item = next((item[key] for key in ("image", "data", "image_url", "url") if key in item), None)
    if isinstance(item, Image.Image):
        return item
    try:
        encoded = item if isinstance(item, bytes) else base64.b64decode(item.rpartition(",")[2])
        return Image.open(io.BytesIO(encoded), formats=_FORMATS)
    except (AttributeError, OSError, ValueError) as error:
        raise ValueError("An image could not be read. Return it as a PIL image, or as base64 data.") from error


def _picture(item: Any) -> Picture:
    """A compressed copy, since an environment may redraw its frame and an evaluation holds many. Equal pixels match."""
    upright = ImageOps.exif_transpose(_opened(item)).convert("RGBA")
    size, on_white = upright.size, Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright)
    packed = zlib.compress(on_white.convert("RGB").tobytes(), 1)
    key = hashlib.sha256(repr(size).encode() + packed).hexdigest()
    return Picture(key, lambda: Image.frombytes("RGB", size, zlib.decompress(packed)))
