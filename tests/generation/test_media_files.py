"""Files are read as a viewer or player shows them, and play as they were made."""

import struct
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageSequence, TiffTags

from offload_disk.errors import ArgumentError, OffloadWarning
from offload_disk.generation import media, sounds, videos
from offload_disk.generation.media import Clip, Reading, read_clip
from offload_disk.generation.writing import write
from offload_disk.recipes.interfaces import Medium
from tests.support.media import ffmpeg

GREEN = (40, 200, 60)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, wanted=None, **reading):
    return read_clip(Path(name), wanted, Reading(**reading))


def first_frame(name, **reading):
    return np.asarray(read(name, **reading).frames[0], int)


def greys(count):
    return [Image.new("RGB", (16, 16), (4 * index,) * 3) for index in range(count)]


def indices(clip):
    return [round(frame.getpixel((0, 0))[0] / 4) for frame in clip.frames]


def noise(seed, channels=3):
    return np.random.default_rng(seed).integers(256, size=(8, 8, channels), dtype=np.uint8)


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        ("a.png", np.uint16, 2**16 - 1),
        ("a.tif", np.float32, 1),
        ("a.tif", np.float32, 7.5),
        ("a.tif", np.int32, 2**31 - 1),
        ("a.tif", np.int32, 2**16 - 1),
    ],
)
def test_a_deep_image_keeps_its_ramp(name, dtype, white):
    Image.fromarray(np.linspace(0, white, 256)[None].astype(dtype)).save(name)
    assert np.abs(first_frame(name)[0, :, 0] - np.arange(256)).max() <= 1


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(noise(0)).save("a.png", exif=exif)
    assert np.array_equal(first_frame("a.png"), np.rot90(noise(0), -1))


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    for profile, expected in (srgb, GREEN), (swapped, GREEN[::-1]), (b"damaged", GREEN):
        Image.new("RGB", (2, 2), GREEN).save("a.png", icc_profile=profile)
        assert np.abs(first_frame("a.png") - expected).max() <= 1


@pytest.mark.parametrize("keeps_alpha", [False, True])
def test_colours_that_cannot_be_seen_do_not_matter(keeps_alpha):
    for seed in 1, 2:
        pixels = noise(0, 4)
        pixels[:4] = noise(seed, 4)[:4] * [1, 1, 1, 0]
        Image.fromarray(pixels).save(f"{seed}.png")
    one, other = (first_frame(f"{seed}.png", keeps_alpha=keeps_alpha) for seed in (1, 2))
    assert np.array_equal(one, other)
    assert np.array_equal(one[4:], pixels[4:]) if keeps_alpha else (one[:4] == 255).all()


@pytest.mark.parametrize("visible", [noise(0), 0])
def test_the_hole_of_an_erased_picture_is_the_mask(visible):
    pixels = np.full((8, 8, 4), 255, np.uint8)
    pixels[..., :3], pixels[:4, :, 3] = visible, 0
    Image.fromarray(pixels).save("a.png")
    with pytest.warns(OffloadWarning, match="transparent part"):
        assert np.array_equal(first_frame("a.png", is_mask=True)[..., 0], 255 - pixels[..., 3])


def test_white_strokes_on_a_transparent_layer_are_the_mask():
    pixels = np.full((8, 8, 4), 255, np.uint8)
    pixels[:4] = noise(0, 4)[:4] * [1, 1, 1, 0]
    Image.fromarray(pixels).save("a.png")
    assert np.array_equal(first_frame("a.png", is_mask=True)[..., 0], pixels[..., 3])
    assert np.array_equal(first_frame("a.png")[..., 0], pixels[..., 3])


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png"])
def test_a_pause_in_an_animation_is_held(name):
    first, *rest = greys(4)
    first.save(name, save_all=True, append_images=rest, duration=[100, 100, 100, 1000], lossless=True)
    clip = read(name)
    assert clip.fps == 10 and indices(clip) == [0, 1, 2] + [3] * 10


def test_frames_of_unequal_durations_stay_in_time_with_the_sound():
    # Ten frames in the first second, two in the next, and a tone that starts half a second in.
    source = "color=black:16x16:r=10:d=2.1,format=gray,geq=lum=4*N,select=lt(n\\,10)+not(mod(n\\,5))"
    tone = "-itsoffset 0.5 -f lavfi -i sine=440:r=8000:d=1"
    ffmpeg(f"-f lavfi -i {source} {tone} -fps_mode vfr -c:v ffv1 -c:a pcm_s16le a.mkv")
    clip = read("a.mkv")
    assert clip.fps == 10 and indices(clip) == [*range(10), *[10] * 5, *[15] * 5, 20]
    assert np.flatnonzero(clip.sound.samples[0])[0] == pytest.approx(4000, abs=10)


@pytest.mark.parametrize(
    "turn", ["-display_rotation 90", "-display_rotation 180", "-display_hflip", "-display_rotation 270 -display_vflip"]
)
def test_a_video_is_turned_as_a_player_turns_it(turn):
    ffmpeg("-f lavfi -i testsrc=32x16:r=5:d=0.4 flat.mp4")
    ffmpeg(f"{turn} -i flat.mp4 -c copy turned.mp4")
    ffmpeg("-i turned.mp4 -frames:v 1 shown.png")
    assert np.abs(first_frame("turned.mp4") - first_frame("shown.png")).mean() < 8


def test_pixels_that_are_not_square_are_stretched():
    ffmpeg("-f lavfi -i testsrc=32x16:r=5:d=0.4 -vf setsar=2 a.mp4")
    assert read("a.mp4").frames[0].size == (64, 16)


@pytest.mark.parametrize(("size", "matrix"), [("1280x16", "bt709"), ("64x16", "bt601")])
def test_an_untagged_video_has_the_colours_that_a_player_guesses(size, matrix):
    Image.new("RGB", (16, 16), GREEN).save("a.png")
    ffmpeg(f"-i a.png -vf scale={size}:out_color_matrix={matrix},format=yuv420p,setparams=colorspace=unknown a.y4m")
    assert np.abs(first_frame("a.y4m") - GREEN).max() <= 3


@pytest.mark.parametrize("transfer", ["smpte2084", "arib-std-b67"])
def test_hdr_is_tone_mapped(transfer):
    def read_back(light):
        """zimg encodes linear light, in which 1 is the white of paper."""
        np.repeat(np.array(light, "<f4")[[1, 2, 0]], 256).tofile("a.raw")
        nits, gain = (1000, 0.203) if transfer == "arib-std-b67" else (203, 1)
        (np.fromfile("a.raw", "<f4") * gain).tofile("a.raw")
        encode = f"zscale=tin=linear:pin=709:min=gbr:rin=pc:t={transfer}:p=2020:m=2020_ncl:r=tv:npl={nits}:agamma=0"
        ffmpeg(f"-f rawvideo -s 16x16 -pix_fmt gbrpf32le -i a.raw -vf {encode},format=yuv420p10le -c:v ffv1 a.mkv")
        return first_frame("a.mkv")[8, 8]

    assert np.abs(read_back([0.0212, 0.5776, 0.0452]) - GREEN).max() <= 8
    assert 225 < read_back([1] * 3).min() < read_back([4] * 3).min() < 255


def test_only_the_wanted_frames_are_decoded(monkeypatch):
    ffmpeg("-f lavfi -i testsrc=32x16:r=10:d=60 -f lavfi -i sine=440:r=8000:d=60 -c:a flac a.mkv")
    converted, convert = [], videos._in_rgb
    monkeypatch.setattr(videos, "_in_rgb", lambda *args: converted.append(None) or convert(*args))
    clip = read("a.mkv", length=17, size=(16, 8))
    assert len(clip.frames) == len(converted) == 17 and clip.frames[0].size == (16, 8)
    assert clip.sound.samples.shape == (1, 13600)

    converted.clear()
    monkeypatch.setattr(media, "MAX_VIDEO_PIXELS", 100 * 32 * 16)
    with pytest.raises(ArgumentError, match=r"limit of 100 frames at 32x16.*--frames"):
        read("a.mkv")
    assert len(converted) == 1


def test_inputs_past_the_limits_are_refused(monkeypatch):
    for side in 13_000, 60_000:
        Path("a.ppm").write_text(f"P6 {side} {side} 255\n")
        with pytest.raises(ArgumentError, match="limit of 150,000,000 pixels"):
            read("a.ppm")
    first, *rest = greys(4)
    first.save("a.gif", save_all=True, append_images=rest, duration=[20, 20, 20, 600_000])
    with pytest.raises(ArgumentError, match="limit of 10,000 frames"):
        read("a.gif")
    ffmpeg("-f lavfi -i sine=440:r=8000:d=61 a.flac")
    monkeypatch.setattr(sounds, "MAX_SOUND_SECONDS", 60)
    with pytest.raises(ArgumentError, match="limit of 1 minutes"):
        read("a.flac", Medium.SOUND)


@pytest.mark.parametrize(("stored", "wanted"), [(2, 1), (1, 2), (6, 2), (2, 2)])
def test_sound_keeps_its_level_in_other_channels_and_at_another_rate(stored, wanted):
    ffmpeg(f"-f lavfi -i aevalsrc={'|'.join(['0.9*sin(2*PI*440*t)'] * stored)}:s=8000:d=0.5 a.wav")
    samples = read("a.wav", Medium.SOUND).sound.converted(16000, wanted).samples
    expected = 0.9 * np.sin(2 * np.pi * 440 * np.arange(8000) / 16000)
    np.testing.assert_allclose(samples[:, 50:-50], np.tile(expected[50:-50], (wanted, 1)), atol=0.01)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.mov", "a.webm"])
def test_a_written_video_states_its_colours(name):
    write(Clip([Image.new("RGB", (1280, 16), GREEN)] * 2, 10), Path(name), "")
    with av.open(name) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range) == (1, 1, 13, 1)
    shown = np.frombuffer(ffmpeg(f"-i {name} -pix_fmt rgb24 -f rawvideo -"), np.uint8).reshape(-1, 3)
    assert np.abs(shown.astype(int) - GREEN).max() <= 3


@pytest.mark.filterwarnings("ignore:.*has lost frames")
@pytest.mark.parametrize("name", ["a.gif", "a.webp"])
@pytest.mark.parametrize("fps", [16, 24, 30, 60])
def test_a_written_animation_lasts_as_long_as_it_was_made(name, fps):
    write(Clip(greys(fps), fps), Path(name), "")
    durations = [(frame.load(), frame.info["duration"])[1] for frame in ImageSequence.Iterator(Image.open(name))]
    assert sum(durations) == 1000 and min(durations) > 10
    assert len(read(name).frames) == len(durations)


@pytest.mark.parametrize("name", ["a.jpg", "a.webp"])
@pytest.mark.parametrize("prompt", ["un café", "\N{FOX FACE}" * 40_000], ids=["short", "long"])
def test_the_settings_are_a_user_comment_of_the_type_that_exif_prescribes(name, prompt):
    write(Clip(greys(1)), Path(name), f"{prompt}\nSteps: 2")
    image = Image.open(name)
    assert struct.pack(">HH", ExifTags.Base.UserComment, TiffTags.UNDEFINED) in image.info["exif"]
    comment = image.getexif().get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment]
    kept, settings = comment.removeprefix(b"UNICODE\0").decode("utf-16-be").split("\n")
    assert settings == "Steps: 2" and prompt.startswith(kept) and len(kept) >= min(len(prompt), 15_000)
