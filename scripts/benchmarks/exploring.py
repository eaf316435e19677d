"""Choosing: `sweep`, `diff`, `search` and `suggest`, each beside one compile of one mesh."""

import time

import shardsim as ss
from benchmarks.programs import CHIP, MESH, PROGRAMS, compiled, plan_of
from benchmarks.timing import Row, Rows, seconds

DEVICES = {"small": 8, "large": 64}
_ONE_COMPILE = "`jit`'s trace and compile of one mesh"


def sweep(size: str) -> Rows:
    job, sweep = PROGRAMS[size](), ss.sweep
    options = {"in_specs": job["in_specs"], "donate_argnums": job["donate_argnums"], "memory_limit": "1TB"}
    start = time.perf_counter()
    rows = sweep(job["fn"], *job["args"], devices=DEVICES[size], axes=tuple(MESH), chip=CHIP, **options)
    sweeping = time.perf_counter() - start
    comparing = seconds(lambda: ss.diff(rows[0].plan, rows[1].plan, CHIP).to_dict())
    xla = compiled(job, rows[0].plan)
    yield Row(f"`sweep`, {len(rows)} meshes of {DEVICES[size]} devices", sweeping, _ONE_COMPILE, xla.whole)
    yield Row("`diff` of the best two", comparing, "The same", xla.whole)


def search(size: str) -> Rows:
    job, search, devices = PROGRAMS[size](is_pinned=False), ss.search, DEVICES[size]
    options = {"chip": CHIP, "donate_argnums": job["donate_argnums"]}
    searching = seconds(lambda: search(job["fn"], *job["args"], devices=devices, **options))
    mesh = {"data": devices // 4, "model": 4}
    suggesting = seconds(
        lambda: ss.suggest(job["fn"], *job["args"], mesh=mesh, in_specs=job["in_specs"], **options)
    )
    by_hand = PROGRAMS[size]()
    xla = compiled(by_hand, plan_of(by_hand, mesh))
    yield Row(f"`search`, {devices} devices", searching, _ONE_COMPILE, xla.whole)
    yield Row("`suggest`", suggesting, "The same", xla.whole)


PARTS = sweep, search
