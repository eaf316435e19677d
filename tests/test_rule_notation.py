import random
import re

import pytest
from garbling import garbled

import shardsim as ss
from shardsim.rules.notation import parse_rule
from shardsim.rules.rule import make_rule

PRODUCT = [(2, 3), (3, 4)]


@pytest.mark.parametrize(
    "text",
    [
        "ik,kj->ij",
        " ik, kj -> ij \n",
        "i k, k j -> i j",
        "rows inner, inner cols -> rows cols sum = inner",
        "... width, width out -> ... out",
        "... k, kj -> ... j",
        "([i, k], [k, j]) -> ([i, j]) sum=k",
    ],
)
def test_each_spelling_gives_the_same_rule(text):
    assert str(parse_rule(text, PRODUCT)) == "([i,k],[k,j])->([i,j]) sum=k"


def test_a_word_is_one_factor_even_where_its_letters_would_fit():
    assert len(parse_rule("... dim -> ... dim whole=dim", [(2, 3, 4, 5)]).whole) == 1


def test_notes_add_up_and_may_give_sizes():
    assert str(parse_rule("ijk->ijk whole=i, whole=k", [(2, 3, 4)])).endswith("whole=i,k")
    assert parse_rule("(heads size) -> heads size size=4", [(12,)]).sizes == (3, 4)


def random_rule(pick):
    names = range(pick.choice([3, 6, 30]))
    sizes = {name: pick.randint(1, 4) for name in names}
    operands = [list(names), *(pick.sample(names, pick.randint(0, 3)) for _ in range(pick.randint(0, 2)))]
    kept = pick.sample(names, pick.randint(2, 3))
    whole = pick.sample(names, 1)
    reduced = [name for name in names if name not in (*kept, *whole)]
    results = [pick.choice([kept, [kept[:2], *kept[2:]]])]
    reduction = pick.choice(["sum", "max"]) if reduced else "sum"
    return make_rule(operands, results, [], sizes=sizes, reduced=reduced, whole=whole, reduction=reduction)


def meaning(rule):
    """The same for rules that differ only in how their factors are numbered."""
    dims = [dim for tensor in (*rule.operands, *rule.results) for dim in tensor]
    number = {factor: at for at, factor in enumerate(dict.fromkeys(f for dim in dims for f in dim))}
    kinds = [{number[f] for f in kind} for kind in (rule.reduced, rule.whole, rule.blocked)]
    return [[(number[f], rule.sizes[f]) for f in dim] for dim in dims], kinds, rule.reduced and rule.reduction


def test_printed_rules_read_back():
    pick = random.Random(0)
    for rule in (random_rule(pick) for _ in range(200)):
        assert meaning(parse_rule(str(rule), list(map(rule.shape_of, rule.operands)))) == meaning(rule)


def test_garbled_rules_are_refused_or_read_in_full():
    pick, accepted = random.Random(0), 0
    texts = ["ik,kj->ij max=k", "...k,kj->(jk) whole=k", "m k, k n -> m n", "([i,k],[k,j])->([i,j]) sum=k"]
    for _ in range(4000):
        text = garbled(pick, pick.choice(texts), most=2)
        try:
            rule = parse_rule(text, PRODUCT)
        except ss.ShardsimError:
            continue
        accepted += 1
        assert list(map(rule.shape_of, rule.operands)) == PRODUCT
        assert meaning(parse_rule(str(rule), PRODUCT)) == meaning(rule), text
        assert re.fullmatch(r"(?:[\w\s,=()\[\]]|->|\.\.\.)*", text)
        assert (text.count("("), text.count("[")) == (text.count(")"), text.count("]"))
    assert accepted > 100


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ij->i whole=k", "Unknown factor 'k'"),
        ("ij->i max=j min=j", "both max and min"),
        ("i$j->ij", "Cannot read"),
        ("(ij->ij", "Cannot read"),
        ("...i...->i", "Cannot read"),
        ("ijk->i", r"gives 3 dimensions to \(2, 3\)"),
        ("ii->i", "i would be both 2 and 3"),
        ("ij->...i", "no operand has"),
        ("rows cols -> row", "size of 'row'"),
    ],
)
def test_what_cannot_be_meant_is_refused(text, message):
    with pytest.raises(ss.ShardsimError, match=message):
        parse_rule(text, [(2, 3)])
