"""Image files, data URLs and Pillow's images, and their decoding. Nothing here uses the network."""

import base64
import hashlib
import io
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import numpy as np

from mtp_kernels.errors import MtpError, MtpWarning

from ..files import refuse_lfs_pointer

if TYPE_CHECKING:
    import PIL.Image

MAX_IMAGES = 256  # in a prompt
MAX_PIXELS = 2**26
MAX_BYTES = 2**26
_MAX_ASPECT = 200
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # some of Pillow's others run outside programs
_ADVICE = "save it again as PNG or JPEG"
_DECODING = threading.Lock()  # the filters of warnings are the whole process's


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Surrounds Pillow's work, which can fail in any way on a damaged file."""
    import PIL.Image

    with _DECODING, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")  # of sizes that we refuse, and of damaged metadata
        try:
            yield
        except MtpError:
            raise
        except PIL.Image.DecompressionBombError:
            raise MtpError(f"{name} is far over the limit of {MAX_PIXELS:,} pixels; scale it down") from None
        except PIL.UnidentifiedImageError:
            raise MtpError(f"{name} is damaged, or is none of {', '.join(_FORMATS)}; {_ADVICE}") from None
        except Exception as error:
            cause = " ".join(str(error)[:80].split()) or type(error).__name__
            raise MtpError(f"{name} is damaged ({cause}); {_ADVICE}") from None


@contextmanager
def _without_standard_error() -> Iterator[None]:
    """Silences libtiff, which prints its complaints itself before Pillow raises."""
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _check_size(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise MtpError(f"{name} has {width} x {height} pixels, over the limit of {MAX_PIXELS:,}; scale it down")
    if not width * height or max(width, height) > _MAX_ASPECT * min(width, height):
        raise MtpError(f"{name} is {width} x {height}, and a side may be {_MAX_ASPECT} times the other; crop it")


def _upright_rgb(picture: "PIL.Image.Image", name: str) -> "PIL.Image.Image":
    """The picture as a viewer shows it: turned as its EXIF data say, and over white where it is transparent."""
    import PIL.Image
    import PIL.ImageOps

    picture = PIL.ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):  # converting would clip it
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.mode in ("I", "F"):
        raise MtpError(f"{name} has 32-bit pixels, whose range is unknown; {_ADVICE}")
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


@dataclass(frozen=True)
class Image:
    """An image that is still encoded. Its name is for messages."""

    name: str
    content: bytes = field(repr=False)

    def _open(self) -> "PIL.Image.Image":
        import PIL.Image

        PIL.Image.init()
        picture = PIL.Image.open(io.BytesIO(self.content), formats=[f for f in _FORMATS if f in PIL.Image.OPEN])
        _check_size(self.name, *picture.size)
        return picture

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.content).digest()

    @cached_property
    def size(self) -> tuple[int, int]:
        """Its two sides, from its header. EXIF data may yet swap them."""
        with _explained(self.name):
            return self._open().size

    @property
    def data_url(self) -> str:
        with _explained(self.name):
            kind = str(self._open().format).lower().replace("mpo", "jpeg")
        return f"data:image/{kind};base64,{base64.b64encode(self.content).decode()}"

    def decoded(self) -> "PIL.Image.Image":
        """Its pixels, upright and in RGB."""
        with _explained(self.name):
            self._open().verify()  # decoding skips a PNG's checksums
            picture = self._open()
            # A camera's JPEG may hold a preview or a depth map too.
            has_more = getattr(picture, "is_animated", False) and picture.format != "MPO"
            with _without_standard_error() if picture.format == "TIFF" else nullcontext():
                pixels = _upright_rgb(picture, self.name)
        if has_more:
            warnings.warn(f"{self.name} has several frames, and only the first is used", MtpWarning, stacklevel=2)
        return pixels


def _within_limit(name: str, content: bytes) -> Image:
    if len(content) > MAX_BYTES:
        raise MtpError(f"{name} is over {MAX_BYTES // 2**20} MiB; scale it down, or save it as JPEG")
    return Image(name, content)


def is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def is_remote(text: str) -> bool:
    return bool(re.match(r"(?!file:)[a-z][a-z0-9+.-]{1,20}://", text, re.IGNORECASE))


def from_data_url(url: str, name: str) -> Image:
    """The image in a `data:` URL. Any other text is refused, so this is safe for what a stranger sends."""
    head, _, payload = url.partition(",")
    if not (is_data_url(url) and head.lower().endswith(";base64")):
        raise MtpError(f"{name} must be a data URL, as nothing is fetched; send it as data:image/png;base64,...")
    payload = "".join(unquote(payload).split()).rstrip("=")
    try:
        return _within_limit(name, base64.b64decode(payload + "=" * (-len(payload) % 4), "-_", validate=True))
    except MtpError:
        raise
    except ValueError:
        raise MtpError(f"{name} is not valid base64; encode the file again") from None


def local_path(text: str) -> Path:
    """What a path or a `file:` URL names."""
    path = unquote(text[len("file://") :]) if text.lower().startswith("file://") else text
    return Path(os.path.expanduser(path))  # noqa: PTH111 - this one leaves an unknown ~user alone


def from_file(path: Path) -> Image:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "it is no path"
        raise MtpError(f"cannot read the image {str(path)!r:.200}: {cause}; check the path") from None
    refuse_lfs_pointer(path, content)
    return _within_limit(str(path), content)


def is_picture(value: Any) -> bool:
    """Whether it is one of Pillow's images."""
    return hasattr(value, "getbands")


def as_image(source: Any, name: str = "the image") -> Image:
    """From a path, a data URL, a file's bytes or one of Pillow's images."""
    if isinstance(source, Image):
        return source
    if isinstance(source, bytes | bytearray):
        return _within_limit(name, bytes(source))
    if is_picture(source):
        with _explained(name):
            _check_size(name, *source.size)
            _upright_rgb(source, name).save(content := io.BytesIO(), "PNG", compress_level=1)
        return Image(name, content.getvalue())
    if not isinstance(source, str | os.PathLike):
        raise MtpError(f"{name} is a {type(source).__name__}; give a path, a data URL, bytes or a Pillow image")
    if is_data_url(text := str(os.fspath(source))):
        return from_data_url(text, name)
    if is_remote(text):
        raise MtpError(f"{text!r:.100} is not fetched; download the image, and give its path or a data URL")
    return from_file(local_path(text))


Opener = Callable[[Any, str], Image]  # from what stands for an image, and what to call it


def opened(sources: Any, opener: Opener = as_image) -> list[Image]:
    """A prompt's images, from None, one of them or several."""
    is_one = isinstance(sources, str | bytes | bytearray) or not hasattr(sources, "__iter__")
    listed = [] if sources is None else [sources] if is_one else list(sources)
    if len(listed) > MAX_IMAGES:
        raise MtpError(f"the prompt has {len(listed):,} images, and the limit is {MAX_IMAGES}; send fewer")
    return [opener(source, f"image {number}") for number, source in enumerate(listed, 1)]
