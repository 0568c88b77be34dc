import pytest
from hypothesis import given
from hypothesis import strategies as st

from offload_disk.errors import ArgumentError
from offload_disk.plan import format_size, parse_size


@pytest.mark.parametrize(
    ("typed", "nbytes"),
    [
        ("8GB", 8 * 10**9),
        ("8 gb", 8 * 10**9),
        ("8Gb", 8 * 10**9),
        (" 8G\n", 8 * 10**9),
        ("8\N{NO-BREAK SPACE}GB", 8 * 10**9),
        ("7.5GiB", 15 * 2**29),
        ("7,5 GB", 7_500_000_000),
        ("0,125 GB", 125_000_000),
        (".5T", 5 * 10**11),
        ("4.35GB", 4_350_000_000),
        ("512MiB", 2**29),
        ("8 B", 8),
        ("60%", 600),
        ("12,5 %", 125),
        (8_000_000_000, 8 * 10**9),
        (8e9, 8 * 10**9),
        ("8000000000", 8 * 10**9),
        ("8,000,000,000", 8 * 10**9),
        (0, 0),
    ],
)
def test_sizes_are_read_as_people_type_them(typed, nbytes):
    assert parse_size(typed, 1000, "budget") == nbytes


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("8", '"8GB"'),
        (8, '"8GB"'),
        (7.5, '"7.5GB"'),
        ("1,500 MB", "1500 or 1.500"),
        ("120%", "at most 100%"),
        *(
            (bad, "not a size")
            for bad in ["", "GB", "-1GB", -1, "8 gigs", "8Gbit", "1.2.3GB", True, None, float("nan")]
        ),
    ],
)
def test_a_doubtful_size_is_refused_with_a_hint(typed, hint):
    with pytest.raises(ArgumentError, match=f"max_host_memory=.*{hint}"):
        parse_size(typed, 1000, "max_host_memory")


def test_a_share_needs_a_total():
    with pytest.raises(ArgumentError, match="no total"):
        parse_size("60%", None, "budget")


@pytest.mark.parametrize(
    ("nbytes", "shown"),
    [(0, "0 B"), (999, "999 B"), (4096, "4.1 kB"), (999_600, "1 MB"), (23_802_816_640, "23.8 GB"), (10**15, "1000 TB")],
)
def test_sizes_are_shown_to_three_figures(nbytes, shown):
    assert format_size(nbytes) == shown


@given(st.integers(0, 10**14))
def test_a_size_rounded_up_can_be_typed_back(nbytes):
    assert nbytes <= parse_size(format_size(nbytes, round_up=True), None, "budget") <= nbytes * 1.01
