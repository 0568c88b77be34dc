"""Turn a decoded picture into the 8-bit sRGB pixels that a viewer shows, or into a mask."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image, ImageCms, ImageOps, TiffImagePlugin

_TOLERANCE = 16  # levels within which a pixel counts as black, white or grey
_UNSIGNED = (1,)  # a TIFF's default sample format


def as_shown(image: Image.Image) -> Image.Image:
    """An upright copy in RGB, or in RGBA if any pixel is transparent."""
    upright = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):  # as depth maps are saved; `convert` would clip them
        return _in_eight_bits(np.asarray(upright), image).convert("RGB")
    upright = _in_srgb(upright)
    return upright.convert("RGBA" if _has_transparency(upright) else "RGB")


def flattened(image: Image.Image) -> Image.Image:
    """In RGB, on a white background. A white drawing, which that would erase, gets a black one."""
    if image.mode != "RGBA":
        return image.convert("RGB")
    on_white = _on(image, "white")
    return _on(image, "black") if on_white.convert("L").getextrema() == (255, 255) else on_white


def without_hidden_colours(image: Image.Image) -> Image.Image:
    """In RGBA, with every fully transparent pixel black."""
    pixels = np.array(image.convert("RGBA"))
    pixels[pixels[..., 3] == 0] = 0
    return Image.fromarray(pixels)


def has_hole(mask: Image.Image) -> bool:
    """Whether a mask marks its area by being erased there. White strokes on a transparent layer mark their own."""
    if mask.mode != "RGBA":
        return False
    pixels = np.asarray(mask)
    is_visible = pixels[..., 3] >= 128
    if is_visible.all():
        return False
    if not is_visible.any():
        return True
    colours = pixels[is_visible][:, :3]
    darkest, brightest = colours.min(axis=1), colours.max(axis=1)
    is_white, is_black = darkest > 255 - _TOLERANCE, brightest < _TOLERANCE
    is_drawing = is_white.any() and (is_white | is_black).mean() > 0.9 and (brightest - darkest).max() < _TOLERANCE
    return not is_drawing


def as_mask(mask: Image.Image, from_hole: bool) -> Image.Image:
    """In RGB, white where to paint anew."""
    if from_hole:
        return ImageOps.invert(mask.convert("RGBA").getchannel("A")).convert("RGB")
    return _on(mask, "black") if mask.mode == "RGBA" else mask


def resized(image: Image.Image, size: tuple[int, int] | None) -> Image.Image:
    return image if size in (None, image.size) else image.resize(size, Image.Resampling.LANCZOS)


def _on(image: Image.Image, background: str) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image).convert("RGB")


def _has_transparency(image: Image.Image) -> bool:
    return image.has_transparency_data and image.convert("RGBA").getchannel("A").getextrema() != (255, 255)


def _in_eight_bits(values: np.ndarray, source: Image.Image) -> Image.Image:
    """16-bit values and floats from 0 to 1 have a known range. Any others are stretched from black to white."""
    if source.mode.startswith("I;16") or (source.mode == "I" and source.format in ("PNG", "PPM")):
        return Image.fromarray((values >> 8).astype(np.uint8))
    if source.mode == "I" and getattr(source, "tag_v2", {}).get(TiffImagePlugin.SAMPLEFORMAT, _UNSIGNED) == _UNSIGNED:
        values = values.view(np.uint32)  # Pillow holds these as signed
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    if low >= 0 and high <= 1:
        low, high = 0.0, 1.0
    levels = np.nan_to_num((values - low) * (255 / (high - low or 1)))
    return Image.fromarray(levels.clip(0, 255).round().astype(np.uint8))


def _in_srgb(image: Image.Image) -> Image.Image:
    """Phones save in Display P3, and print shops in CMYK. Like a viewer, this ignores a profile that is damaged."""
    if image.mode in ("RGB", "RGBA", "CMYK") and (embedded := image.info.get("icc_profile")):
        with suppress(OSError, ImageCms.PyCMSError):
            profile = ImageCms.ImageCmsProfile(io.BytesIO(embedded))
            if "sRGB" not in ImageCms.getProfileDescription(profile):
                mode = "RGB" if image.mode == "CMYK" else image.mode
                image = (
                    ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode=mode) or image
                )
                image.info.pop("icc_profile", None)
    return image
