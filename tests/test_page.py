"""The page: what it says of a plan, what it folds, and what it must not give away."""

import base64
import html
import re
import runpy
from html.parser import HTMLParser

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P
from test_pictures import HOSTILE, MESH, ROOT, labels, matmul, mlp_sweep, printed

import shardsim as ss
from shardsim.views.listing import listing_of
from shardsim.views.outline import Outline, folded_paths
from shardsim.views.show import html_of, page_of, svg_of

PROGRAM = """\
import jax, jax.numpy as jnp
TOKEN = "secret above"
def block(x, w):
    hidden = jnp.tanh(x @ w["up"])  # </code><script>alert(1)</script>
    return x + hidden @ w["down"]
PASSWORD = "secret below"

def loss(params, x):
    note = "secret far from any op"
    note = 1
    note = 2
    for w in params["blocks"]:
        x = block(x, w)
    return jnp.sum(x * params["gain"])
"""


def layered_plan(folder, layers=12, gain="gain"):
    (path := folder / "net.py").write_text(PROGRAM.replace('"gain"', repr(gain)))

    def array(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    params = {"blocks": [{"up": array(64, 192), "down": array(192, 64)}] * layers, gain: array(64)}
    specs = [("up", P("x", "y")), ("down", P("y", "x")), (".*", P())], P("x")
    step = jax.grad(runpy.run_path(str(path))["loss"])
    return ss.predict(step, params, array(1024, 64), mesh=MESH, in_specs=specs)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return layered_plan(tmp_path_factory.mktemp("private-folder"))


def tags_of(page):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(page)
    return found


def words_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def test_folding_loses_nothing(plan):
    outline = Outline(plan)
    assert sum(ops.count for ops in outline.ops) == len(plan.steps)
    assert sum(sends.calls for sends in outline.sends) == len(plan.collectives)
    totals = [sends.total_bytes for sends in outline.sends]
    assert totals == sorted(totals, reverse=True)
    assert sum(totals) == plan.bytes_sent
    assert sorted(path for fold in outline.tensors["argument"] for path in fold.paths) == sorted(
        plan.arguments
    )


def test_more_layers_make_no_more_rows(plan, tmp_path):
    def rows(plan):
        return sum("data-find" in found or "data-op" in found for _, found in tags_of(page_of(plan)))

    assert rows(layered_plan(tmp_path, layers=3)) == rows(plan)
    assert "params/blocks/*/up f32[64/x,192/y] \u00d712" in words_of(page_of(plan))


def test_only_layer_numbers_fold():
    paths = ["s/0/Dense_0/w", "s/0/Dense_1/w", "norm1", "norm2", "0/w", "1/w"]
    assert list(folded_paths(paths)) == ["s/0/Dense_*/w", "norm1", "norm2", "0/w", "1/w"]


def test_each_line_has_its_layout_and_traffic(plan):
    lines = {line.number: line for file in listing_of(Outline(plan).ops) for line in file.lines}
    assert lines[4].layout == "f32[1024/x,192/y]"
    for number in (4, 5):
        sent = sum(found.total_bytes for found in plan.collectives if found.source.line == number)
        assert lines[number].sent.total() == sent > 0
    assert re.search(r"4 +hidden = jnp.tanh.* f32\[1024/x,192/y\] +[\d.]+ MB", printed(plan))


def test_a_plan_shows_its_memory_and_time_on_the_chip(plan):
    small = ss.chip_of("tpu-v4").replace(memory=plan.memory.peak // 2)
    words = words_of(page_of(plan, chip=small))
    assert "DOES NOT FIT" in words
    assert "assumed" not in words
    assert labels(ss.estimate(plan, small))[0] in words
    assert next(text for text in labels(plan.memory) if text.startswith("peak")) in words
    assert "tpu-v5p (assumed)" in words_of(page_of(plan))


def test_a_plan_shares_a_page_with_its_check():
    plan = ss.predict(jnp.sum, jnp.ones(6), mesh=MESH, in_specs=(P("x"),))
    words = words_of(page_of([ss.check(plan), plan]))
    assert re.search(r"✓ layouts match .* output result .* all-reduce over x 4 B = 4 B .* Collectives", words)


def test_findings_are_listed_with_their_fix():
    def step(params, state):
        return params["w"] - state["mu"]["w"]

    w = {"w": jax.ShapeDtypeStruct((1024, 1024), jnp.float32)}
    plan = ss.predict(step, w, {"mu": w}, mesh={"x": 8}, in_specs=(P("x"), P()))
    assert plan.findings[0].fix in words_of(page_of(plan))
    assert plan.findings[0].fix in words_of(html_of(plan.findings))


def test_a_page_keeps_paths_and_other_source_to_itself(plan):
    for shown in (page_of(plan), html_of(plan), printed(plan)):
        assert "def block(x, w):" in shown
        assert "secret" not in shown
        assert "private-folder" not in shown
        assert str(ROOT) not in shown


def test_a_failed_trace_in_a_sweep_names_no_folder():
    def fussy(x):
        def inner(block):
            if block.shape[0] < 4:
                raise ValueError("See /home/someone/my work/net.py:3, f32[8/x]")
            return block

        return jax.shard_map(inner, in_specs=P("x"), out_specs=P("x"))(x)

    sweep = ss.sweep(fussy, jnp.ones(8), devices=4, axes=("x", "y"), chip="tpu-v5p")
    assert "See net.py:3, f32[8/x]" in page_of(sweep)


def test_source_and_paths_stay_text(tmp_path):
    page = page_of(layered_plan(tmp_path, layers=1, gain=HOSTILE))
    assert [tag for tag, _ in tags_of(page)].count("script") == 1
    assert "# </code><script>alert(1)</script>" in words_of(page)
    assert "params/</text><script>" in words_of(page)
    assert "\x1b" not in page


def test_source_that_is_gone_leaves_the_lines(tmp_path):
    (path := tmp_path / "gone.py").write_text("def cube(x):\n    return x**3")
    plan = ss.predict(runpy.run_path(str(path))["cube"], jnp.ones(4), mesh=MESH, in_specs=(P("x"),))
    assert "2 return x**3 f32[4/x]" in words_of(page_of(plan))
    path.unlink()
    assert "sent 2 f32[4/x]" in words_of(page_of(plan))


def test_find_lists_matches_by_name_or_line(plan, capsys):
    def found(query):
        ss.show(plan, find=query)
        return capsys.readouterr().out

    assert "params/blocks/*/up" in found("blocks/11/up")
    assert "down" not in found("blocks/11/up")
    assert "f32[1024/x,192/y]" in found("net.py:4")
    assert "Nothing matches" in found("net.py:1")


def test_a_fragment_carries_its_picture_as_an_image_too():
    (image,) = [found for tag, found in tags_of(html_of(matmul())) if tag == "img"]
    assert base64.b64decode(image["src"].partition(",")[2]).decode() == svg_of(matmul())
    assert "script" not in [tag for tag, _ in tags_of(html_of(matmul()))]


def test_a_sweep_page_lists_every_mesh_and_explains_the_best():
    sweep = mlp_sweep(memory_limit="150MB")
    words = words_of(page_of(sweep))
    assert all(str(ss.Mesh(row.mesh)) in words for row in (*sweep, *sweep.rejected))
    assert f"{ss.Mesh(sweep[0].mesh)} ★ best" in words
    assert f"layer on {ss.Mesh(sweep[0].mesh)}" in words


def test_a_search_page_has_the_code_to_paste_and_the_plan():
    x = jax.ShapeDtypeStruct((256, 256), jnp.float32)
    found = ss.search(jnp.matmul, x, x, mesh={"x": 2}, chip="tpu-v4")
    words = words_of(page_of(found))
    assert " ".join(found.to_code().split()) in words
    assert "MFU, on tpu-v4" in words


def test_a_diff_shows_as_text(plan, tmp_path):
    assert "sent per device" in words_of(html_of(ss.diff(plan, layered_plan(tmp_path, layers=2))))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["check", "matmul", "6/y,4/x", "4,6"], ["Checks against NumPy and XLA", "LOCAL WORK", "PREDICTED"]),
        (
            ["explain", ROOT / "examples/mlp.py:train", "--mesh", "data=2,model=2"],
            ["Collectives", "gelu"],
        ),
        (
            ["sweep", "gpt2", "--batch", "4", "--sequence", "128", "--devices", "4", "--chip", "tpu-v5p"],
            ["★ best", "Collectives"],
        ),
    ],
)
def test_commands_write_one_page_that_refers_to_nothing(cli, tmp_path, words, expected):
    status, _, errors = cli(*words, "--html", tmp_path / "page.html")
    assert status == 0, errors
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert all(text in words_of(page) for text in expected)
    assert [
        found.get("src") or found["href"] for _, found in tags_of(page) if {"src", "href"} & found.keys()
    ] == ["data:,"]
    assert "url(" not in page


def test_long_lists_are_cut_and_say_so(tmp_path, monkeypatch):
    plan = layered_plan(tmp_path, layers=2)
    whole = page_of(plan)
    monkeypatch.setattr("shardsim.views.sections._MOST_LISTED", 1)
    cut = page_of(plan)
    assert "Not listed" not in whole and len(cut) < len(whole)
    assert all(noun in cut for noun in ("cheaper collectives", "smaller arguments", "later ops"))
    with pytest.raises(ss.ShardsimError, match="over 1,000 things"):
        page_of([plan] * 1001)
