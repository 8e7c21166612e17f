"""The spellings of units."""

import pytest

from tilewright.storage.conventions.units import ome_unit, parse_unit, unit_symbol


@pytest.mark.parametrize(
    ("spellings", "symbol", "size"),
    [
        (["um", "µm", "\N{GREEK SMALL LETTER MU}m", "uM", "Microns", "micrometres", r"\u00B5m"], "µm", 1e-6),
        (["Å", "\N{ANGSTROM SIGN}", "A", "Angstroms", r"\u00C5"], "Å", 1e-10),
        (["mm", "MM"], "mm", 1e-3),
        (["Mm", "megameter"], "Mm", 1e6),
        (["inches", '"', "Inch"], "in", 0.0254),
        (["thou"], "thou", 2.54e-5),
        (["ms", "msec", "milliseconds"], "ms", 1e-3),
        (["s", "secs", "Seconds"], "s", 1),
        (["mins", "minute"], "min", 60),
    ],
)
def test_files_options_and_coordinates_know_the_same_spellings(spellings, symbol, size):
    for text in spellings:
        assert (unit_symbol(text), parse_unit(text).size) == (symbol, pytest.approx(size)), text


@pytest.mark.parametrize("text", ["pixel", "", "K", "hPa", "degrees", None])
def test_an_image_has_only_lengths_and_durations(text):
    assert ome_unit(text) is None


def test_the_units_of_coordinates():
    assert parse_unit("Hours Since 1970-01-02T01:00Z")[:2] == ("time", 3600)
    assert parse_unit("Hours Since 1970-01-02T01:00Z").zero == 25 * 3600
    assert [parse_unit(text)[:2] for text in ("millibars", "Pa", "degrees_east", "months since 2000-01-01")] == [
        ("pressure", 100),
        ("pressure", 1),
        ("angle", 1),
        (None, 1),
    ]
