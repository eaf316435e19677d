"""Whole programs against the compiler. `scripts/fuzz.py` does the same at length."""

import corpus
import pytest
import random_programs

import shardsim as ss


def checked(case, **options):
    plan = ss.predict(case.fn, *case.args, mesh=case.mesh, in_specs=case.in_specs)
    return plan, ss.check(plan, **options)


@pytest.mark.parametrize("name", corpus.CASES)
def test_corpus(name):
    plan, report = checked(corpus.CASES[name]())
    assert report.values_match and report.layouts_match, report
    assert report.traffic_matches or plan.unknown, report


@pytest.mark.parametrize("seed", range(40))
def test_generated_programs(seed):
    plan, report = checked(random_programs.generate(seed))
    assert report.values_match and report.layouts_match, report
    assert report.traffic_matches or plan.unknown, report
