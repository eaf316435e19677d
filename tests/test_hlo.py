import random

import pytest
from random_programs import MESHES, random_spec

import shardsim as ss
from shardsim.layout.axes import joined
from shardsim.verify.hlo import HloError, parse_module
from shardsim.verify.hlo_devices import axes_along, read_sharding
from shardsim.verify.hlo_traffic import TrafficReader

MESH = ss.Mesh({"a": 2, "b": 4})


def traffic(instruction):
    module = parse_module(
        f"ENTRY %main (x: f32[8]) -> f32[8] {{\n  %x = f32[8] parameter(0)\n  ROOT %y = {instruction}\n}}"
    )
    return [str(found) for found in TrafficReader(module, MESH).of_computation(module.entry)]


@pytest.mark.parametrize(
    ("groups", "axes"),
    [
        ("{{0,4},{1,5},{2,6},{3,7}}", "a"),
        ("[4,2]<=[2,4]T(1,0)", "a"),
        ("[4,2]<=[8]", "b:(2)2"),
        ("mesh['p'=4,'q'=2] {'p':(1)2}", "a"),
        ("mesh['p'=2,'q'=4], device_ids=([4,2]T(1,0)) {'p'}", "b:(2)2"),
    ],
)
def test_groups_get_their_axis_names_back(groups, axes):
    assert traffic(f"f32[8] all-reduce(%x), replica_groups={groups}, to_apply=%add") == [
        f"all-reduce({axes}) 32 B"
    ]


@pytest.mark.parametrize(
    ("text", "tensor"),
    [
        ("devices=[4,2]<=[2,4]T(1,0)}", "8/b,8/a"),
        ("devices=[1,4,2]0,4,1,5,2,6,3,7 last_tile_dim_replicate}", "8,8/b"),
        ("mesh['a'=2,'b'=4], [{'b':(2)2,'a'},{}]}", "8/b:(2)2/a,8"),
        ("replicated}", "8,8"),
    ],
)
def test_shardings_in_each_spelling(text, tensor):
    assert read_sharding(text, 2, MESH) == ss.Tensor(tensor).on(MESH).layout


@pytest.mark.parametrize("seed", range(30))
def test_any_order_of_axes_is_recovered(seed):
    pick = random.Random(seed)
    mesh = ss.Mesh(pick.choice(MESHES))
    axes = joined(*ss.Tensor((24, 24), random_spec(pick, (24, 24), mesh.shape), mesh=mesh).layout)
    assert axes_along(pick.choice(mesh.groups(axes)), mesh) == axes


@pytest.mark.parametrize(
    "instruction",
    [
        "f32[8] all-reduce(%x), replica_groups=ring(8)",
        "f32[8] all-reduce(%x)",
        "f32[8] all-to-some(%x), replica_groups={}",
        "f32[8]",
    ],
)
def test_what_is_not_understood_is_an_error_not_silence(instruction):
    with pytest.raises(HloError):
        traffic(instruction)
