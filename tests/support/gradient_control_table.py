"""The gradient cases of control flow and sequences."""

import numpy as np

from support.gradient_cases import Fed, Fixed, graph, normal

_CELL = "m = MatMul (row, w) a = Add (m, h) next = Tanh (a)"
_COUNTERS = "int64 i, bool c"
CONTROL = [
    *(
        graph(
            "If",
            """y, z = If (flag) <then_branch = t () => (T[] p, T[] q) { p = Mul (x, w) q = Identity (w) },
                                 else_branch = e () => (T[] r, T[] s) { r = Sin (x) s = Concat <axis = 0> (w, w) }>""",
            "y z",
            **{"flag": Fed(np.array(flag)), "x": (2, 3), "w": (3,)},
        )
        for flag in (True, False)
    ),
    *(
        graph(
            "Scan",
            f"""last, count, y = Scan <num_scan_inputs = 1, {settings},
                body = b (T[] h, int64 n, T[] row) => (T[] next, int64 more, T[] out) {{
                    {_CELL} more = Add (n, n) out = Mul (next, h) }}> (h0, one, x)""",
            "last y",
            **{"h0": (3, 2), "one": 1, "x": (3, 3, 2), "w": (2, 2)},
        )
        for settings in (
            "scan_input_axes = [0]",
            "scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-1]",
            "scan_input_axes = [-2], scan_output_directions = [1], scan_output_axes = [1]",
        )
    ),
    graph(
        "Scan",
        """y = Scan <num_scan_inputs = 2, body = b (T[] u, T[] v) => (T[] out) {
            out = Scan <num_scan_inputs = 1, body = c (T[] e) => (T[] f) { f = Mul (e, v) }> (u) }> (x, z)""",
        **{"x": (2, 3), "z": (2, 4)},
    ),
    graph(
        "Scan",
        f"""y = Scan <num_scan_inputs = 1, directions = [1], body = b (T[2] h, T[2] row) => (T[2] next) {{ {_CELL} }}>
            ("", h0, x)""",
        **{"h0": (2, 2), "x": (2, 3, 2), "w": (2, 2), "opset": 8},
    ),
    *(
        graph(
            "Loop",
            f"""last, y = Loop (n, "", h0) <body = b ({_COUNTERS}, T[] h) => (bool d, T[] next, T[] out) {{
                d = Identity (c) row = Gather (x, i) {_CELL} out = Mul (next, h) }}>""",
            "last y",
            **{"n": Fed(np.array(turns)), "h0": (3, 2), "x": (3, 3, 2), "w": (2, 2), "opset": 11},
        )
        for turns in (3, 0)
    ),
    graph(
        "Loop",
        f"""y, unused = Loop ("", go, x, w) <body = b ({_COUNTERS}, T[] p, T[] q) => (bool d, T[] r, T[] s) {{
            d = Less (i, two) r = Mul (p, q) s = Sin (p) }}>""",
        **{"go": True, "two": 2, "x": (3,), "w": (3,)},
    ),
    graph(
        "Loop",
        f"""y = Loop (n, "", x) <body = b ({_COUNTERS}, T[] grown) => (bool d, T[] longer) {{
            d = Identity (c) part = Mul (grown, w) bent = Sin (part) longer = Concat <axis = 0> (grown, bent) }}>""",
        **{"n": 3, "x": (1, 2), "w": (2,)},
    ),
    graph(
        "Loop",
        f"""empty = SequenceEmpty <dtype = CODE> ()
            last, all = Loop (n, "", x, empty) <body = b ({_COUNTERS}, T[] h, held) => (bool d, T[] next, longer) {{
                d = Identity (c) next = Mul (h, x) longer = SequenceInsert (held, next) }}>
            y = ConcatFromSequence <axis = 0, new_axis = 1> (all)""",
        **{"n": 3, "x": (2,), "order": 1},
    ),
    graph(
        "Loop",
        f"""y, z, same = Loop (n, "", x, x, w) <body = b ({_COUNTERS}, T[] p, T[] q, T[] held)
            => (bool d, T[] r, T[] r2, T[] held2) {{
                d = Identity (c) first = Less (i, one) r2 = Identity (p) held2 = Identity (held)
                r = If (first) <then_branch = t () => (T[] a) {{ a = Mul (q, held) }},
                    else_branch = e () => (T[] inner) {{
                        inner = Loop (i, "", q) <body = l (int64 j, bool f, T[] u) => (bool h, T[] v) {{
                            h = Identity (f) s = Mul (u, w) v = Sin (s) }}> }}> }}>""",
        "y same",
        **{"n": 4, "one": 1, "x": (2, 3), "w": (3,)},
    ),
    graph(
        "Loop",
        f"""y = Loop (n, go, start) <body = b ({_COUNTERS}, T[] sum) => (bool d, T[] more) {{
            d = Identity (c) square = Mul (x, x) more = Add (sum, square) }}>""",
        **{"n": 2, "go": True, "start": (1,), "x": (2, 3)},
    ),
    graph(
        "Scan",
        """a, b, y = Scan <num_scan_inputs = 1, body = b (T[] p, T[] q, T[] row) => (T[] r, T[] s, T[] out) {
            r = Mul (q, row) s = Sin (w) out = Cos (p) }> (zero, zero, rows)""",
        **{"zero": Fixed(np.zeros(2)), "rows": Fed(normal(4, 2)), "w": (2,)},
    ),
    graph(
        "Sequences",
        """a = SequenceConstruct (x, w, x) b = SequenceInsert (a, w, back) c = SequenceErase (b, zero)
           item = SequenceAt (c, back) d = SequenceErase (c) all = ConcatFromSequence <axis = 0> (d) y = Sin (all)""",
        "y item",
        **{"x": (2, 2), "w": (1, 2), "back": -1, "zero": 0},
    ),
    graph(
        "SequenceMap",
        """rows = SplitToSequence <axis = 1, keepdims = 0> (x)
           scaled = SequenceMap (rows, w) <body = b (T[] row, T[] gain) => (T[] out) { out = Mul (row, gain) }>
           y = ConcatFromSequence <axis = 0> (scaled)""",
        **{"x": (2, 3), "w": (2,), "order": 1},
    ),
]
