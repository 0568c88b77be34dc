"""Tone mapping, for the HDR video that phones record. The transfer functions are those of ITU-R BT.2100."""

from functools import cache

import numpy as np

PQ, HLG = 16, 18  # FFmpeg's numbers for them

_WHITE_NITS = 203  # of a sheet of paper, by BT.2408
_KNEE = 0.6  # of that white. Darker colours stay as they are.
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_SRGB = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def tone_mapped(codes: np.ndarray, transfer: int) -> np.ndarray:
    """From 16-bit RGB in BT.2020 to 8-bit sRGB. Highlights are compressed, and keep their hue."""
    light = _light_of_codes(transfer)[codes]
    if transfer == HLG:  # which holds the scene's light, and leaves the contrast to the display
        light *= (light @ _LUMINANCE)[..., None] ** 0.2
    light = np.maximum(light @ _BT2020_TO_SRGB.T, 0) / _WHITE_NITS
    peak = np.maximum(light.max(axis=-1, keepdims=True), _KNEE)
    light *= (1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE)) / peak
    signal = np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)
    return np.asarray((signal * 255).round(), np.uint8)


@cache
def _light_of_codes(transfer: int) -> np.ndarray:
    """In nits, for HLG once a display of 1,000 nits has applied its gamma of 1.2."""
    signal = np.linspace(0, 1, 2**16)
    if transfer == HLG:
        scene = np.where(signal > 0.5, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12, signal**2 / 3)
        return np.asarray(scene * 1000 ** (1 / 1.2), np.float32)
    root = signal ** (1 / 78.84375)
    relative = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
    return np.asarray(10_000 * relative ** (16384 / 2610), np.float32)
