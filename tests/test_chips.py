import json

import pytest

import shardsim as ss
from shardsim.cost.topology import domain_shape
from shardsim.cost.units import read_quantity
from shardsim.words import format_seconds

OWN = {
    "flops": "500 TFLOP/s",
    "memory": "96GiB",
    "memory_bandwidth": 2e12,
    "link_bandwidth": "100 GB/s",
    "network_bandwidth": "400 Gbit/s",
    "torus": "8x8",
    "efficiency": {"matmul": 0.6},
}


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("80GB", 80e9),
        (" 80 gib ", 80 * 2**30),
        ("80G", 80e9),
        ("1.5e9", 1.5e9),
        ("400Gb/s", 50e9),
        ("2 PFLOPS", 2e15),
    ],
)
def test_quantities(text, number):
    assert read_quantity(text, "a size") == number


@pytest.mark.parametrize("given", ["", "lots", "80,5GB", "-1GB", "1e999", 0, True, None, float("nan")])
def test_what_is_no_quantity(given):
    with pytest.raises(ss.ShardsimError, match="as a size"):
        read_quantity(given, "a size")


def test_seconds_take_a_fitting_unit():
    assert list(map(format_seconds, [0, 2.5e-6, 0.9996e-3, 0.25, 1234])) == [
        "0 s",
        "2.5 µs",
        "1 ms",
        "250 ms",
        "1,234 s",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_chip_from_a_file_as_it_is_saved(tmp_path, encoding):
    path = tmp_path / "ours.json"
    content = OWN | {"vendor": {"url": None}, "tile": None}
    path.write_text(json.dumps(content, indent=2), encoding=encoding, newline="\r\n")
    expected = ss.Chip(
        "ours", 5e14, 96 * 2**30, 2e12, 1e11, 5e10, 64, (8, 8), efficiency=ss.Efficiency(matmul=0.6)
    )
    assert ss.chip_of(path) == ss.chip_of(str(path)) == expected


def test_a_chip_can_start_from_another():
    chip = ss.chip_of({"like": "H100-SXM", "name": "nvl72", "domain": 72})
    assert chip == ss.CHIPS["h100-sxm"].replace(name="nvl72", domain=72)
    chip = ss.chip_of({"like": "TPU v5p", "memory_type": "HBM2e", "hop_seconds": "2 µs", "launch_seconds": 0})
    assert chip == ss.CHIPS["tpu-v5p"].replace(name="custom", hop_seconds=2e-6, launch_seconds=0)
    with pytest.raises(ss.ShardsimError, match="give a positive number"):
        chip.replace(memory="80GB")


@pytest.mark.parametrize(
    ("chip", "message"),
    [
        ("tpu-v5", "Did you mean 'tpu-v5"),
        ("missing.json", "Cannot read missing.json"),
        (7, "is not a chip"),
        ({"flops": 1e15}, "has no memory, memory_bandwidth"),
        ({"like": "h200", "memory_bandwith": 1}, "Did you mean 'memory_bandwidth'"),
        (OWN | {"efficiency": {"matmul": 60}}, "at most 1"),
        (OWN | {"efficiency": {"matmull": 0.6}}, "Did you mean 'matmul'"),
        (OWN | {"efficiency": 0.6}, "shares by name"),
        (OWN | {"domain": 2.5}, "whole number"),
        (OWN | {"torus": 8}, "pod's shape"),
        ("H100", "Did you mean 'h100-sxm'"),
        (OWN | {"memory": 80}, "Add its unit"),
        (OWN | {"link_bandwidth": "900 gb/s"}, "bytes or bits"),
        (OWN | {"hop_seconds": "1m"}, "Give seconds"),
        ({"like": "h200", "hbm": "96GB"}, "Unknown key 'hbm'"),
        ({"like": "h200", "specs": {"memory": "96GB"}}, "Unknown key 'specs'"),
    ],
)
def test_bad_chips(chip, message):
    with pytest.raises(ss.ShardsimError, match=message):
        ss.chip_of(chip)


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "is not JSON"), ("[]", "no JSON object"), (" " * 10_000_001, "too large")],
    ids=range(3),
)
def test_bad_files(tmp_path, content, message):
    (path := tmp_path / "chip.json").write_text(content)
    with pytest.raises(ss.ShardsimError, match=message):
        ss.chip_of(path)


@pytest.mark.parametrize(
    ("name", "devices", "shape"),
    [
        ("tpu-v5p", 256, (4, 8, 8)),
        ("tpu-v5p", 8960, (16, 20, 28)),
        ("tpu-v5e", 1024, (16, 16)),
        ("h200", 12, (6,)),
    ],
)
def test_the_shape_of_a_slice_or_node(name, devices, shape):
    chip = ss.CHIPS[name]
    assert domain_shape(devices, chip.domain, chip.torus) == shape
