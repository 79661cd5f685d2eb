"""The runtime's built-in functions of rows, and of the masks that pick their lanes."""

from collections.abc import Iterator

from rotadj_emulator._llvm import Value, where
from rotadj_emulator._runtime.rows import Kind, built_in


def matched(a: Value, b: Value) -> tuple[Value, Value]:
    """Two operands in one type. A number takes a row's type, and an integer a float's."""
    model = max(a, b, key=lambda each: (each.lanes, each.is_float))
    for each in (a, b):
        is_other_row = each.lanes > 1 and each.whole_type != model.whole_type
        if is_other_row or each.is_float > model.is_float:
            raise TypeError(f"{a.whole_type} does not go with {b.whole_type}")
    return Kind(model.type).cast(a), Kind(model.type).cast(b)


@built_in
def select(mask: Value, yes: Value, no: Value) -> Value:
    yes, no = matched(yes, no)
    return where(mask.as_truths(max(yes.lanes, no.lanes)), yes, no)


shuffled = built_in(Value.shuffled)
truncated = built_in(lambda row: row.intrinsic("trunc"))
fused = built_in(lambda a, b, c: a.intrinsic("fma", b, c))
"""a b + c, with one rounding."""
any_bits = built_in(lambda row: row.reduced("or").resized(64))
"""The bits that any lane of a row has."""
lowest = built_in(lambda mask: mask.intrinsic("cttz"))
"""The number of a mask's lowest bit."""
count = built_in(lambda mask: mask.intrinsic("ctpop"))


def lanes_in(mask: int) -> Iterator[int]:
    """The numbers of a mask's bits, from the lowest, for a `for` loop."""
    return (lane for lane in range(64) if mask >> lane & 1)
