"""Pictures and their terminal forms say what the layouts say."""

import io
import itertools
import re
import runpy
import xml.etree.ElementTree as ET
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from rich.console import Console

import shardsim as ss
from shardsim.verify.survey import built_in_cases
from shardsim.views.blocks import ON_COLOUR, Blocks, abridged, colour_of, device_rows
from shardsim.views.moves import AFTER, BEFORE, WHY_SHARED, WITHIN, moves_of
from shardsim.views.show import html_of, svg_of, text_of

ROOT = Path(__file__).parents[1]
MESH, LARGE_MESH = {"x": 2, "y": 3}, {"data": 64, "fsdp": 16, "model": 4}
HOSTILE = '</text><script>alert("[bold]&")</script>\x1b[2J'


def labels(obj, **options):
    return [text.text for text in ET.fromstring(svg_of(obj, **options)).findall("{*}text")]


def printed(obj):
    Console(file=(screen := io.StringIO()), width=160).print(text_of(obj))
    return screen.getvalue()


def matmul():
    return ss.infer("matmul", "64/y,32/x", "32,48", mesh=MESH)


def mlp_sweep(**options):
    def layer(w, x):
        return jnp.tanh(x @ w).sum()

    args = jax.ShapeDtypeStruct((4096, 4096), "float32"), jax.ShapeDtypeStruct((8192, 4096), "float32")
    specs = P(None, "model"), P("data")
    options |= {"devices": 16, "axes": ("data", "model"), "in_specs": specs, "chip": "tpu-v5p"}
    return ss.sweep(jax.grad(layer), *args, **options)


@pytest.mark.parametrize(
    "text",
    [
        "f32[]",
        "f32[]{max:z,x}",
        "7/y",
        "5/z/x,3/y",
        "3,4/y:(2)2",
        "f32[2/y,5]{sum:x}",
        "3/y,2,5/x,7/z",
        "f32[4/y:(1)2,2/z,9/x,1]{sum:y:(2)2}",
    ],
)
def test_each_device_is_drawn_once_on_the_block_that_it_holds(text):
    mesh = ss.Mesh({"x": 2, "one": 1, "y": 4, "z": 3}, np.random.default_rng(0).permutation(24) + 100)
    tensor = ss.Tensor(text).on(mesh)
    blocks, drawn = Blocks(tensor), []
    terms = range(mesh.groups(tensor.owed).shape[1])
    grid = blocks.sheets(99), blocks.spans(blocks.down, 99), blocks.spans(blocks.across, 99), terms
    for sheet, row, column, term in itertools.product(*grid):
        spans = sheet | {blocks.down: row, blocks.across: column}
        expected = [
            (spans[dim].start, spans[dim].stop) if dim in spans else (0, size)
            for dim, size in enumerate(tensor.shape)
        ]
        for device in blocks.holders(sheet, row, column, term, 99):
            position = mesh.process_ids.index(device)
            assert [(held.start, held.stop) for held in tensor.index_ranges(position)] == expected
            assert mesh.index_along(tensor.owed, position) == term
            drawn.append(device)
    assert sorted(drawn) == sorted(mesh.process_ids)


def test_a_tensor_shows_its_ranges_padding_copies_and_terms():
    tensor = ss.Tensor("f32[64/y,48]{sum:x}").on({"x": 2, "y": 3, "z": 2})
    for shown in ("\n".join(labels(tensor)), printed(tensor)):
        for fact in ("22:44", "44:64", "+2 pad", "2 copies, over z", "term x=1", "\n+", "mesh x=2,y=3,z=2"):
            assert fact in shown


def test_an_array_is_drawn_where_its_shards_are():
    devices = ss.devices_for(ss.Mesh(MESH)).mesh.devices
    mesh = jax.sharding.Mesh(devices[::-1, ::-1], ("x", "y"))
    array = jax.device_put(np.zeros((4, 5, 6)), NamedSharding(mesh, P("x", None, "y")))
    shards = sorted(array.addressable_shards, key=lambda shard: (shard.index[0].start, shard.index[2].start))
    ids = [str(shard.device.id) for shard in shards]
    shown = labels(array)
    start = shown.index("4:6") + 1
    assert shown[start : start + 8] == ["0:2", *ids[:3], "2:4", *ids[3:]]
    assert "mesh device=1" in labels(jnp.ones((2, 3, 4, 5)))


def test_thousands_of_devices_are_abridged_but_the_end_of_the_data_is_kept():
    shown = labels(ss.Tensor("130/data,4096/fsdp,8/model").on(LARGE_MESH))
    assert len(shown) < 350
    assert {"0", "4095", "4,096 devices", "…"} <= set(shown)
    assert {"129:130", "+2 pad", "empty"} <= set(labels(ss.Tensor("130/data,4096").on(LARGE_MESH)))
    assert abridged(9, 5, keep=[4]) == [0, 1, 2, 3, 4, None, 8]


def test_device_colours_are_distinct_and_their_numbers_legible():
    def luminance(colour):
        channels = np.array(list(bytes.fromhex(colour[1:]))) / 255
        return (((channels + 0.055) / 1.055) ** 2.4) @ [0.2126, 0.7152, 0.0722]

    assert len({colour_of(device) for device in range(64)}) == 64
    darkest = min(luminance(colour_of(device)) for device in range(4096))
    assert (darkest + 0.05) / (luminance(ON_COLOUR) + 0.05) >= 4.5  # WCAG's contrast for small text


def test_a_step_reads_left_to_right():
    places = {text.text: float(text.get("x")) for text in ET.fromstring(svg_of(matmul())).findall("{*}text")}
    order = ["f32[32,48]", "slice", "f32[32/x,48]", "matmul", "f32[64/y,48]{sum:x}", "(1) all-reduce"]
    assert sorted(order, key=places.get) == order
    assert places["f32[64/y,48]"] > places["(1) all-reduce"]
    assert "4.22 kB sent per device, in 3 groups of 2" in places
    assert "{0 3} {1 4} {2 5}" in printed(matmul())


def test_groups_are_those_of_the_mesh():
    mesh = ss.Mesh({"a": 2, "b": 4, "c": 3})
    for axes in [(mesh.axis("a"), mesh.axis("c")), mesh.axis("b").split(2)[:1]]:
        assert [row[1] for row in device_rows(mesh, axes, (99, 99))] == mesh.groups(axes).tolist()


@pytest.mark.parametrize(
    ("op", "inputs", "options", "places"),
    [
        ("matmul", ["64/x,32", "32/x,48/y"], {"policy": "xla"}, [(BEFORE, 1)]),
        ("add_grad", ["4/x,6/y", "4,6", "6"], {}, [(AFTER, 1)]),
        ("softmax", ["4,6/y"], {"policy": "xla"}, [(WITHIN, 0)] * 2),
        ("relu", ["f32[4,6]{sum:x}"], {}, [(BEFORE, 0)]),
    ],
)
def test_each_collective_is_drawn_at_its_tensor(op, inputs, options, places):
    assert [move.place for move in moves_of(ss.infer(op, *inputs, mesh=MESH, **options))] == places


def test_a_reshard_that_two_ops_share_is_explained():
    def twice(x, y, w):
        return x @ w, y @ w

    plan = ss.predict(twice, *np.ones((2, 64, 4), "f"), np.ones((4, 4), "f"), mesh=MESH, in_specs=P("x"))
    first, second = plan.steps
    assert "(1) all-gather" in labels(first)
    assert WHY_SHARED in labels(second)
    assert WHY_SHARED not in labels(first)


def test_every_collective_of_the_built_in_cases_is_drawn():
    for case in built_in_cases(ss.Mesh(MESH)):
        step = case.infer("xla")
        shown = labels(step)
        for number, collective in enumerate(step.collectives, 1):
            assert f"({number}) {collective.kind} over {','.join(collective.axes)}" in shown


def test_a_check_marks_differences_and_only_those():
    differing = ss.infer("layer_norm", "8/x,6,4", "24", "24/y", mesh=MESH, begin_norm_axis=1)
    agreeing = ss.infer("matmul", "6/y,4/x", "4/x,2", mesh=MESH, policy="xla")
    differs, agrees = ss.check_all([differing, agreeing])
    assert {"✗ layouts DIFFER", "≠", "f32[8/x,6,4]", "f32[8/x,6/y,4]"} <= set(labels(differs))
    assert re.search(r"f32\[8/x,6,4\] +≠ +f32\[8/x,6/y,4\]", printed(differs))
    assert "✓ layouts match" in labels(agrees)
    assert "≠" not in html_of(agrees) + printed(agrees)


def test_a_sweep_puts_meshes_on_their_side_of_the_limit_and_stars_the_best():
    sweep = mlp_sweep(memory_limit="150MB")
    svg = ET.fromstring(svg_of(sweep))

    def start(path):
        return tuple(map(float, re.match(r"M([\d.]+) ([\d.]+)", path.get("d")).groups()))

    (wall,) = [start(path)[0] for path in svg.findall("{*}path") if path.get("stroke-dasharray")]
    marks = {path[0].text.split()[0]: path for path in svg.findall("{*}path") if len(path)}
    fitting, too_large = ([marks[str(ss.Mesh(x.mesh))] for x in side] for side in (sweep, sweep.rejected))
    assert max(start(mark)[0] for mark in fitting) < wall < min(start(mark)[0] for mark in too_large)
    assert [mark for mark in marks.values() if mark.get("stroke")] == fitting[:1]
    assert start(fitting[1])[1] > start(fitting[-1])[1]  # slower is higher
    assert "limit 150 MB" in labels(sweep)
    assert "No mesh works." in labels(mlp_sweep(memory_limit="1MB"))


def test_a_counterexample_shows_the_claim_beside_the_truth():
    report = ss.verify_rule(lambda x: x.sum(1), lambda x: P(x.spec[0]), (4, 6), meshes=["2"])
    assert {"✗ THE RULE SAYS", "f32[2]", "✓ REALLY", "f32[2]{sum:x}"} <= set(labels(report))


def test_names_stay_text():
    step = ss.infer("sum", ss.Tensor((4,), P(HOSTILE)), mesh={HOSTILE: 2}, axis=[0])
    assert any('<script>alert("[bold]&")</script>\\x1b' in text for text in labels(step))
    for obj in (step, step.given[0], step.mesh):
        assert "<script" not in html_of(obj)
        assert "[bold]" in printed(obj)
        assert "\x1b" not in printed(obj) + html_of(obj)


def test_results_show_themselves():
    step = matmul()
    for obj in (step, step.outputs[0], step.mesh, step.plan):
        assert "<svg" in obj._repr_html_()
    assert ss.Tensor("4/x")._repr_html_() is None
    assert printed(ss.Tensor("4/x")) == "Tensor('f32[4/x]')\n"


def test_show_prints_outside_a_notebook(capsys):
    ss.show("4/x,6", mesh=MESH)
    assert re.search(r"2:4 │ 3 4 5", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: ss.show(ss.Tensor("4/x")), "has no mesh"),
        (lambda _: ss.show(np.ones(3)), "Cannot draw a ndarray"),
        (lambda _: ss.show([]), "Cannot draw"),
        (lambda _: ss.show(matmul(), find="x"), "looks in a Plan"),
        (lambda _: jax.jit(ss.show)(1.0), "no devices yet"),
        (lambda folder: ss.save(matmul(), folder / "a.png"), r"\.svg or \.html"),
        (lambda folder: ss.save(matmul().plan, folder / "a.svg"), "more than one picture"),
        (lambda folder: ss.save(matmul().plan, folder / "a.html", chip="tpu-v0"), "chip"),
        (lambda folder: ss.save(3, folder / "a.html"), "Cannot draw"),
        (lambda folder: ss.save(matmul(), folder / "missing" / "a.svg"), "Cannot write"),
    ],
)
def test_bad_input_names_the_fix_and_writes_nothing(call, message, tmp_path):
    with pytest.raises(ss.ShardsimError, match=message):
        call(tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_readme_picture_is_current(tmp_path):
    runpy.run_path(ROOT / "scripts/draw_readme_picture.py")["draw"](tmp_path)
    drawn = sorted(tmp_path.iterdir())
    assert "step.svg" in [path.name for path in drawn]
    for path in drawn:
        committed = (ROOT / "docs/images" / path.name).read_bytes()
        assert path.read_bytes() == committed, "Run scripts/draw_readme_picture.py."
