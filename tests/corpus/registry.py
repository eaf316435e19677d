from random_programs import Case

CASES = {}
GRID = {"data": 2, "model": 4}


def case(build):
    """`build` returns (fn, args, in_specs), and then the mesh if that is not GRID."""

    def built():
        fn, args, in_specs, *mesh = build()
        return Case(build.__name__, fn, args, mesh[0] if mesh else GRID, in_specs)

    CASES[build.__name__] = built
    return build
