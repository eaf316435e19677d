import random
import re

import jax.numpy as jnp
import pytest
from garbling import garbled
from jax import lax
from jax.sharding import PartitionSpec as P
from random_programs import MESHES, array, random_spec

import shardsim as ss
from shardsim.layout.axes import joined
from shardsim.verify.compiler import compile_on
from shardsim.verify.hlo import HloError, parse_module
from shardsim.verify.hlo_devices import axes_along, read_sharding
from shardsim.verify.hlo_traffic import TrafficReader

MESH = ss.Mesh({"a": 2, "b": 4})
OVER_A = "channel_id=1, replica_groups=[4,2]<=[2,4]T(1,0), use_global_device_ids=true"
SUM_OVER_A = f"f32[8] all-reduce(%x), {OVER_A}"


def read(text, mesh=MESH):
    return TrafficReader(parse_module(text), mesh).of_module()


def traffic(*instructions, inner=None):
    """`inner` is the body of a computation called %inner."""
    lines = ["%inner (p: f32[8]) -> f32[8] {", f"  ROOT %q = {inner}", "}"] if inner else []
    lines += ["ENTRY %main (x: f32[8]) -> f32[8] {", "  %x = f32[8] parameter(0)"]
    lines += [f"  %y{index} = {instruction}" for index, instruction in enumerate(instructions)]
    return [str(found) for found in read("\n".join([*lines, "}"]))]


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
    ("instruction", "expected"),
    [
        (f"f32[8] all-reduce-start(%x), {OVER_A}", ["all-reduce(a) 32 B"]),
        (f"(f32[8], f32[16]) all-gather-start(%x), {OVER_A}", ["all-gather(a) 32 B"]),
        (
            f"((f32[8], s8[4]), (f32[16], s8[8])) all-gather-start(%x, %x), {OVER_A}",
            ["all-gather(a) 32 B", "all-gather(a) 4 B"],
        ),
        (f"((f32[8], f32[8]), (f32[8], f32[8])) all-to-all-start(%x, %x), {OVER_A}", ["all-to-all(a) 32 B"]),
        (f"((f32[8]), f32[4], s32[]) reduce-scatter-start(%x), {OVER_A}", ["reduce-scatter(a) 16 B"]),
        (
            "(f32[8]{0:T(128)S(1)}, f32[8], u32[], u32[]) collective-permute-start(%x), "
            "source_target_pairs={{0,4}}",
            ["collective-permute(a) 32 B"],
        ),
        (
            f"(pred[8], /*index=1*/f8e4m3fn[<=4,2]{{1,0}}) all-reduce(%x, %x), {OVER_A}",
            ["all-reduce(a) 8 B"] * 2,
        ),
        (f"f32[8] collective-broadcast(%x), {OVER_A}", ["collective-broadcast(a) 32 B"]),
        ("f32[8] all-reduce(%x), channel_id=1, replica_groups={{0}}", ["all-reduce(a,b) 56 B"]),
        ("f32[8] all-reduce(%x), replica_groups={{0},{1,2,3},{4,5},{6,7}}", ["all-reduce(b) 43 B"]),
        ("f32[8] all-reduce-done(%x)", []),
        ("(f32[8], u32[], token[]) send(%x, %x), channel_id=2, is_host_transfer=true", []),
        ('f32[8] add(%x, %x), metadata={op_name="replica_groups={ calls=%nothing"}', []),
        ('f32[8] custom-call(%x), frontend_attributes={kernel_metadata={\n"a":"b"\n}}', []),
    ],
)
def test_forms_that_only_accelerators_print(instruction, expected):
    assert traffic(instruction) == expected


def test_a_wrapped_collective_counts_at_its_start_only():
    start, done = "((f32[8]), f32[8]) async-start(%x), calls=%inner", "f32[8] async-done(%y0), calls=%inner"
    assert traffic(start, done, inner=SUM_OVER_A) == ["all-reduce(a) 32 B"]


@pytest.mark.parametrize(
    ("instruction", "inner"),
    [
        ("f32[8] all-reduce(%x), replica_groups=ring(8)", None),
        ("f32[8] all-reduce(%x), replica_groups={{0},{1}}", None),
        ("f32[8] all-reduce(%x), replica_groups=[1,99999999999]<=[99999999999]", None),
        ("f32[8] all-reduce(%x)", None),
        (f"f32[?] all-reduce(%x), {OVER_A}", None),
        (f"f24[8] all-reduce(%x), {OVER_A}", None),
        ("f32[8] all-to-some(%x)", None),
        ("f32[8] exchange(%x), replica_groups={}", None),
        (f"f32[8] ragged-all-to-all(%x, %x, %x, %x, %x, %x), {OVER_A}", None),
        ("(f32[8], u32[], token[]) send(%x, %x), channel_id=2", None),
        ("(f32[8], u32[], token[]) recv(%x), channel_id=2", None),
        ("f32[8] collective-permute(%x), source_target_pairs={{0,8}}", None),
        ("f32[8]", None),
        ("f32[8] call(%x), to_apply=%missing", None),
        ("f32[8] call(%x), to_apply=%main", None),
        ("f32[8] custom-call(%x), called_computations={%inner}", SUM_OVER_A),
        ("f32[8] repeat(%x), what=%inner", SUM_OVER_A),
    ],
)
def test_what_is_not_understood_is_an_error_not_silence(instruction, inner):
    with pytest.raises(HloError):
        traffic(instruction, inner=inner)


def test_damaged_hlo_is_refused_or_keeps_every_collective():
    def busy(x, w):
        y = lax.fori_loop(0, 3, lambda _, x: jnp.roll(x @ w, 1, 0), x)
        z = lax.cond(y[0, 0] > 0, lambda: y.sum(0), lambda: y[0])
        return [lax.with_sharding_constraint(y, P("b")), z]

    compiled = compile_on(ss.devices_for(MESH).mesh, busy, [array(8, 8)] * 2, [P("a", "b"), P("b")])
    text = re.sub(r", metadata=\{.*?\}", "", compiled.executable.as_text())
    whole, lines, pick = read(text), text.splitlines(), random.Random(0)
    assert len({found.kind for found in whole}) > 2
    assert max(found.count for found in whole) == 3
    telling = [at for at, line in enumerate(lines) if re.search(r"channel_id|while|conditional|^\S", line)]
    refused = 0
    for _ in range(150):
        at = pick.choice(telling)
        damaged = garbled(pick, lines[at], most=1)
        try:
            found = read("\n".join([*lines[:at], damaged, *lines[at + 1 :]]))
        except HloError:
            refused += 1
            continue
        assert len(found) == len(whole) or re.search(r"[\[,]0+[,\]]\S* [\w-]+\(", damaged), damaged
    assert refused > 10
    for _ in range(20):
        with pytest.raises(HloError):
            read(text[: pick.randrange(text.rindex("\n}"))])
